// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The machine that this process runs on: its KVM, and whether it is emulated.

use std::fs;

use anyhow::{Context, Result, ensure};
use kvm_ioctls::Kvm;

/// Opens `/dev/kvm`, unless the CPU lacks VMX and SVM: whatever answers there is not stock KVM.
pub fn open_kvm() -> Result<Kvm> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").context("cannot read /proc/cpuinfo")?;
    ensure!(
        has_virtualization(&cpuinfo),
        "KVM needs VMX or SVM, and this CPU has neither"
    );
    Kvm::new().context("cannot open /dev/kvm, which usually takes membership of group kvm")
}

fn has_virtualization(cpuinfo: &str) -> bool {
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags"));
    flags.is_some_and(|line| line.split(' ').any(|flag| matches!(flag, "vmx" | "svm")))
}

/// Whether this process runs on QEMU's emulated CPU.
pub fn is_emulated() -> bool {
    #[allow(unused_unsafe, reason = "the intrinsic is safe only in newer Rust")]
    // SAFETY: Every x86-64 CPU has CPUID, and any leaf may be read.
    let leaf = unsafe { std::arch::x86_64::__cpuid(0x4000_0000) };
    [leaf.ebx, leaf.ecx, leaf.edx]
        .map(u32::to_le_bytes)
        .concat()
        == b"TCGTCGTCGTCG"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_flags_count() {
        assert!(has_virtualization(
            "processor\t: 0\nflags\t\t: fpu vmx sse\n"
        ));
        assert!(has_virtualization("flags\t\t: fpu svm\n"));
        assert!(!has_virtualization(
            "model name\t: a svm b\nflags\t\t: fpu svm_lock\n"
        ));
        assert!(!has_virtualization(""));
    }
}
