// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The vendor-neutral sample, and the request for one.
//!
//! Every source produces a [`Sample`] and every guest format encodes one, so any host can feed any
//! guest model. Whatever may be unmeasured is optional.

#![forbid(unsafe_code)]

mod branch;
mod counter;
mod memory;

pub(crate) use branch::{Branch, BranchFilter, BranchKind, BranchStack, MAX_BRANCHES};
pub(crate) use counter::{CounterId, CounterSet};
pub(crate) use memory::{Level, MemoryAccess, MemoryOp, Snoop, Tlb};

/// A privilege level, as a PMU tells them apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Ring {
    /// Ring 0.
    #[default]
    Kernel,
    /// Rings 1 to 3.
    User,
}

impl Ring {
    pub(crate) fn of_selector(selector: u16) -> Self {
        match selector & 3 {
            0 => Self::Kernel,
            _ => Self::User,
        }
    }
}

/// A set of privilege levels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Rings {
    pub(crate) kernel: bool,
    pub(crate) user: bool,
}

impl Rings {
    pub(crate) const ALL: Self = Self {
        kernel: true,
        user: true,
    };
    pub(crate) const USER: Self = Self {
        kernel: false,
        user: true,
    };

    pub(crate) fn contains(self, ring: Ring) -> bool {
        match ring {
            Ring::Kernel => self.kernel,
            Ring::User => self.user,
        }
    }
}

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

/// What the guest wants to know about an overflow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Request {
    /// The eventing instruction, for a PEBS record or an IBS sample. Otherwise the guest only
    /// learns where the interrupt lands.
    pub(crate) precise: bool,
    pub(crate) memory: bool,
    pub(crate) registers: bool,
    pub(crate) xmm: bool,
    /// The preceding branches, in the record or in the branch registers.
    pub(crate) branches: Option<BranchFilter>,
}
