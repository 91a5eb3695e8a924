// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a guest's agent and the caller's process tell each other over the [link](super::link).
//!
//! The agent sends a [`Report`], and gets back an [`Order`] or none, both in postcard's format.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The most bytes in one report or order.
pub const MAX_BYTES: usize = 128 << 10;

/// What a command has retired in ring 3, with all its threads and children.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub instructions: u64,
    pub branches: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report<'a> {
    /// Some of `/proc/kallsyms`.
    Symbols(#[serde(with = "serde_bytes")] &'a [u8]),
    /// The command is about to run, and from now on the guest is not to be trusted. It gets the time.
    Starting,
    /// Asks for the next order, as the bell has rung.
    Poll,
    /// Asks for up to this many bytes of standard input, which come as an order.
    WantInput(usize),
    /// The command has ended, after it read this many bytes of standard input.
    Ended { read: u64, counts: Option<Counts> },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// The time since 1970.
    Time(Duration),
    /// Some of standard input, or its end.
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    /// What was typed on the terminal.
    Keys(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The terminal's rows and columns.
    Resize(u16, u16),
    /// A signal for the command's process group.
    Signal(i32),
}
