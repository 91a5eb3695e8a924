// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tells the tests whether Intel's event lists are at hand. The published package leaves this out.

use std::path::Path;

const PERFMON: &str = "../shared/data/perfmon";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Watching a missing folder would rebuild the crate every time. Touch this file once it exists.
    if Path::new(PERFMON).exists() {
        println!("cargo::rerun-if-changed={PERFMON}");
        println!("cargo::rustc-cfg=perfmon_lists");
    }
}
