// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The PMU as the guest sees it: a state machine with no system calls.
//!
//! A vendor's register map turns an MSR index into a `Register`, and the control registers into one
//! `Setting` for each counter. From there on nothing depends on the vendor until a sample is
//! encoded.

#![forbid(unsafe_code)]

mod access;
mod amd;
mod backlog;
mod branches;
mod counters;
mod cpuid;
mod features;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod ibs;
mod ibs_op;
mod intel;
mod lbr;
mod memory;
mod metrics;
mod msr_ranges;
mod overflow;
mod pebs;
mod persist;
mod pmu;
mod profile;
mod registers;
mod source;
#[cfg(test)]
mod tests;
mod unmeasured;

pub(crate) use backlog::Backlog;
pub(crate) use cpuid::{CpuidLeaf, identity_of};
pub(crate) use features::Backing;
pub use features::{Feature, Features, UnknownName};
pub(crate) use persist::DeviceState;
pub use persist::StateError;
pub(crate) use pmu::{Device, Overflow, Pmi};
pub(crate) use profile::Profile;
pub(crate) use source::{Program, Source, Topdown};
