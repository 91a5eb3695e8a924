// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The vendor-neutral sample, and the request for one.
//!
//! Every source produces a [`Sample`] and every guest format encodes one, so any host can serve any
//! guest model. Whatever may be unmeasured is optional.

#![forbid(unsafe_code)]

mod branch;
mod counter;
mod instruction;
mod memory;
mod request;
mod ring;

pub(crate) use branch::{Branch, BranchFilter, BranchKind, BranchStack, MAX_BRANCHES, Recorded};
pub(crate) use counter::{CounterId, CounterSet};
pub(crate) use instruction::{Registers, Sample};
pub(crate) use memory::{Level, MemoryAccess, MemoryOp, Snoop, Tlb};
pub(crate) use request::Request;
pub(crate) use ring::{Ring, Rings};
