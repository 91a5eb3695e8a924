// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The emulated host: Linux with stock kvm-amd on QEMU's emulated CPU, for machines without KVM.

mod kvm;
mod qemu;
mod rerun;

pub use self::kvm::add_kvm;
pub use self::qemu::{Machine, qemu_command};
pub use self::rerun::Rerun;
