// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the translator tells its caller.

use crate::guest::Detour;
use crate::sample::Registers;

/// No stay in the copy counts this many events. It lasts milliseconds.
pub(crate) const MOST_EVENTS: u64 = 1 << 32;

/// How a vCPU in ring 3 is to go on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Start {
    Copy(Detour),
    /// It has to run one instruction itself.
    AfterOneStep,
    /// It has to run this code itself.
    Never,
}

/// The program's own state, after a stay in the copy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Left {
    pub(crate) rip: u64,
    pub(crate) registers: Registers,
    /// The vCPU was found outside the copy, where it may have run uncounted.
    pub(crate) strayed: bool,
}
