// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The adapter between KVM and the device.

mod apicv;
#[cfg(feature = "tracer")]
mod burst;
mod confidential;
mod config;
mod cpuid;
mod debug;
#[cfg(feature = "tracer")]
mod decoder;
mod detour;
mod doorbell;
mod entries;
mod error;
#[cfg(any(test, fuzzing))]
mod fake;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod host;
mod ioctl;
mod laps;
mod pmi;
mod port;
mod rdpmc;
mod records;
mod run_loop;
mod service;
mod setup;
mod shared;
mod state;
mod syscalls;
#[cfg(all(test, feature = "tracer"))]
mod tests;
mod trial;
mod vcpu;
mod view;
mod vm;

pub use config::{Config, Counters};
pub use error::Error;
pub use host::{Host, Offer};
pub use run_loop::Claim;
pub use state::VcpuState;
pub use syscalls::{Syscall, Thread};
pub use vcpu::VcpuPmu;
pub use vm::VmPmu;
