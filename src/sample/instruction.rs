// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a sample says of its instruction.

use super::branch::{Branch, BranchStack};
use super::memory::MemoryAccess;
use super::ring::Ring;

/// The general registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Registers {
    /// In encoding order: RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, then R8 to R15.
    pub(crate) general: [u64; 16],
    pub(crate) rflags: u64,
}

/// One observed instruction.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sample {
    /// The guest's time-stamp counter.
    pub(crate) tsc: Option<u64>,
    pub(crate) ring: Ring,
    /// The eventing instruction.
    pub(crate) ip: u64,
    /// The instruction that runs after it.
    pub(crate) next_ip: Option<u64>,
    /// Whether `ip` caused the event, rather than ran soon after it.
    pub(crate) exact: bool,
    /// As the eventing instruction left them.
    pub(crate) registers: Option<Registers>,
    pub(crate) xmm: Option<[u128; 16]>,
    pub(crate) memory: Option<MemoryAccess>,
    /// The eventing instruction itself, if it is known to be a taken branch.
    pub(crate) branch: Option<Branch>,
    /// The preceding branches. `None` if they were reported one by one as they ran.
    pub(crate) branches: Option<BranchStack>,
    /// Whether it also stands for the earlier periods that got no sample of their own.
    pub(crate) repeatable: bool,
}
