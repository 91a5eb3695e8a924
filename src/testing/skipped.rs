// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! How a test says that it cannot run.

use std::fmt::Display;
use std::io::{self, Write};
use std::thread;

/// Writes past the test harness, which hides what `eprintln!` prints in a test that does not fail.
pub fn skipped(reason: impl Display) {
    let thread = thread::current();
    let test = thread.name().unwrap_or_default();
    let line = format!("test {test} skipped: {reason}\n");
    io::stderr().write_all(line.as_bytes()).unwrap();
}
