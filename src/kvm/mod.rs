// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The adapter between KVM and the device.

mod apicv;
mod confidential;
mod config;
mod debug;
mod doorbell;
mod error;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod host;
mod msr;
mod pmi;
mod rdpmc;
mod records;
mod state;
mod syscalls;
mod trial;
mod vcpu;
mod view;
mod vm;

pub use config::{Config, Counters};
pub use error::Error;
pub use host::{Host, Offer};
pub use state::VcpuState;
pub use syscalls::{Syscall, Thread};
pub use vcpu::{Claim, VcpuPmu};
pub use vm::VmPmu;
