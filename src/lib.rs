// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A performance monitoring unit for KVM guests, in userspace.

#![allow(dead_code, unused_imports)]

#[macro_use]
mod logging;

mod device;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod guest;
mod kvm;
#[cfg(feature = "serde")]
mod names;
mod sample;
mod source;
mod spec;
mod stats;
mod trace;
#[cfg(test)]
mod tracee;

pub use device::{Feature, Features, StateError, UnknownName};
pub use kvm::{Claim, Config, Counters, Error, Host, Offer, VcpuPmu, VcpuState, VmPmu};
pub use kvm::{Syscall, Thread};
pub use source::hardware::{EventPolicy, EventPolicyError};
pub use source::perf::file::ReplayError;
pub use spec::model::Model;
pub use stats::{Exits, Faults, Stats};
