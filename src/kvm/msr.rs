// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads and writes one of KVM's own MSRs, without the allocation of `kvm_bindings::Msrs`.

use std::io;

use kvm_bindings::{KVMIO, kvm_msr_entry, kvm_msrs};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_mut_ref;
use vmm_sys_util::{ioctl_iow_nr, ioctl_iowr_nr};

ioctl_iowr_nr!(KVM_GET_MSRS, KVMIO, 0x88, kvm_msrs);
ioctl_iow_nr!(KVM_SET_MSRS, KVMIO, 0x89, kvm_msrs);

#[repr(C)]
#[derive(Default)]
struct OneMsr {
    header: kvm_msrs,
    entry: kvm_msr_entry,
}

/// The value that KVM read or wrote. `None` if it refused.
fn transfer(vcpu: &VcpuFd, request: u64, index: u32, data: u64) -> io::Result<Option<u64>> {
    let mut list = OneMsr::default();
    (list.header.nmsrs, list.entry.index, list.entry.data) = (1, index, data);
    // SAFETY: `list` is a `kvm_msrs` followed by the one entry that it announces.
    match unsafe { ioctl_with_mut_ref(vcpu, request, &mut list) } {
        ..0 => Err(io::Error::last_os_error()),
        done => Ok((done == 1).then_some(list.entry.data)),
    }
}

pub(super) fn read(vcpu: &VcpuFd, index: u32) -> io::Result<Option<u64>> {
    transfer(vcpu, KVM_GET_MSRS(), index, 0)
}

/// Returns whether KVM took the value.
pub(super) fn write(vcpu: &VcpuFd, index: u32, value: u64) -> io::Result<bool> {
    Ok(transfer(vcpu, KVM_SET_MSRS(), index, value)?.is_some())
}
