// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Makes KVM leave a VM's PMU to userspace.

use std::ops::Range;

use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_CAP_X86_USER_SPACE_MSR, KVM_PMU_CAP_DISABLE, kvm_enable_cap,
};
use kvm_ioctls::{MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VmFd};

use super::error::{Action, Error};

fn enable(vm: &VmFd, cap: u32, argument: u32) -> Result<(), kvm_ioctls::Error> {
    vm.enable_cap(&kvm_enable_cap {
        cap,
        args: [argument.into(), 0, 0, 0],
        ..kvm_enable_cap::default()
    })
}

pub(super) fn disable_kvm_pmu(vm: &VmFd) -> Result<(), Error> {
    // The capability is absent where KVM's PMU is off already.
    let offered = vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into());
    if offered.max(0).cast_unsigned() & KVM_PMU_CAP_DISABLE == 0 {
        return Ok(());
    }
    enable(vm, KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE)
        .action("switch KVM's PMU off, which has to precede the first vCPU")
}

pub(super) fn filter_msrs(vm: &VmFd, ranges: &[Range<u32>], reasons: u32) -> Result<(), Error> {
    /// A clear bit denies. This is the longest bitmap that KVM takes.
    static DENY: [u8; 0x600] = [0; 0x600];
    enable(vm, KVM_CAP_X86_USER_SPACE_MSR, reasons).action("enable MSR exits")?;
    let deny = |range: &Range<u32>| MsrFilterRange {
        flags: MsrFilterRangeFlags::READ | MsrFilterRangeFlags::WRITE,
        base: range.start,
        msr_count: range.end - range.start,
        bitmap: &DENY,
    };
    let ranges: Vec<_> = ranges.iter().map(deny).collect();
    vm.set_msr_filter(MsrFilterDefaultAction::ALLOW, &ranges)
        .action("set the MSR filter")
}
