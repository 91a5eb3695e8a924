// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A performance monitoring unit for KVM guests, in userspace.
//!
//! An unmodified guest sees a modern PMU, and its own `perf` works, on a stock host kernel.
//!
//! # Embedding
//!
//! A VMM makes one [`VmPmu`] for each VM and one [`VcpuPmu`] for each vCPU, and shows the latter
//! every exit. The VM needs KVM's in-kernel local APIC.
//!
//! ```no_run
//! use kvm_bindings::KVM_MAX_CPUID_ENTRIES;
//! use kvm_ioctls::Kvm;
//! use vm_pmu::{Claim, Config, Host, VmPmu};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let memory = vm_memory::GuestMemoryMmap::<()>::new();
//! let kvm = Kvm::new()?;
//! let vm = kvm.create_vm()?;
//! vm.create_irq_chip()?;
//! let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
//!
//! // Once for the VM, before its first vCPU.
//! let vm_pmu = VmPmu::new(&Host::probe(&kvm)?, &vm, &cpuid, &Config::default())?;
//! vm_pmu.install_msr_filter(&vm)?;
//!
//! // Once for each vCPU.
//! let mut vcpu = vm.create_vcpu(0)?;
//! vm_pmu.patch_cpuid(&mut cpuid)?;
//! vcpu.set_cpuid2(&cpuid)?;
//! let mut pmu = vm_pmu.create_vcpu(&vcpu, &memory)?;
//!
//! // On the vCPU's thread.
//! pmu.bind_thread()?;
//! loop {
//!     pmu.before_run(&mut vcpu)?;
//!     let exit = vcpu.run();
//!     if pmu.handle_exit(&exit) == Claim::Mine {
//!         continue;
//!     }
//!     // Serve the exit as before. After EINTR, go round again.
//! }
//! # }
//! ```
//!
//! | If the VMM | It uses |
//! |---|---|
//! | Takes snapshots | [`VcpuPmu::save`], [`VcpuPmu::restore`] and the `serde` feature |
//! | Moves guests between unlike hosts | [`Config::baseline`] and [`Config::max_counters`] |
//! | Reads or writes a vCPU's registers | [`VcpuPmu::settle`] first |
//! | Resets a vCPU in place | [`VcpuPmu::reset`] |
//! | Has an MSR filter | [`VmPmu::msr_ranges`] and [`VmPmu::msr_exit_reasons`] |
//! | Has seccomp filters | [`Thread::syscalls`] |
//! | Uses `SIGRTMIN + 1` | [`Config::kick_signal`] |
//! | Reports metrics from another thread | [`VcpuPmu::stats_handle`] |
//! | Has a debugger | [`VcpuPmu::set_guest_debug`] |
//!
//! The API takes types of [`kvm_ioctls`], [`kvm_bindings`] and [`vm_memory`], which are re-exported.
//! A VMM with other versions of them gets "mismatched types" (E0308).
//!
//! # Cargo features
//!
//! | Feature | Default | What it adds |
//! |---|---|---|
//! | `tracer` | yes | Precise samples, branch records and [`Counters::Exact`] |
//! | `host-records` | yes | [`Config::host_records`], and `tracer` |
//! | `replay` | yes | [`Config::replay`], and `tracer` |
//! | `translator` | yes | [`TranslatorMemory`], and `tracer` |
//! | `serde` | no | Serialization of saved state and statistics |
//!
//! With none of them a guest still counts, and samples by interrupt.
//!
//! In the repository, `examples/embed` is a whole VMM, `docs/embedding.md` has the rules and limits,
//! and `docs/threat-model.md` says what a hostile guest can do.

// Features cut at modules, which leaves a few shared items unused. The full build finds dead code.
#![cfg_attr(
    not(all(feature = "host-records", feature = "replay", feature = "translator")),
    allow(dead_code, unused_imports)
)]

mod counting;
mod device;
mod guest;
mod kvm;
#[cfg(feature = "serde")]
mod names;
mod sample;
mod sampling;
mod spec;
mod stats;
mod sys;
#[cfg(any(test, fuzzing))]
mod testing;
#[cfg(feature = "tracer")]
mod trace;
/// Without a tracer, only its type for breakpoints is left.
#[cfg(not(feature = "tracer"))]
mod trace {
    mod watch;
    pub(crate) use watch::Watch;
}
#[cfg(feature = "translator")]
mod translate;
#[cfg(all(feature = "tracer", not(feature = "translator")))]
mod translate {
    mod absent;
    mod outcome;
    pub(crate) use absent::Translator;
    pub(crate) use outcome::{Ending, Left, Needs, Start};
}
mod warnings;

pub use counting::hardware::{EventPolicy, EventPolicyError};
pub use device::{Feature, Features, StateError, UnknownName};
pub use kvm::{Claim, Config, Counters, Error, Host, Offer, VcpuPmu, VcpuState, VmPmu};
pub use kvm::{Syscall, Thread};
#[cfg(feature = "replay")]
pub use sampling::perf::file::ReplayError;
pub use spec::models::Model;
pub use stats::{Exits, Faults, Stats, StatsHandle};
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub use testing::fuzz;
#[cfg(feature = "translator")]
pub use translate::TranslatorMemory;
pub use {kvm_bindings, kvm_ioctls, vm_memory};
