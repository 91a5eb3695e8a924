// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The [`Port`] of a real vCPU.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::LazyLock;

use kvm_bindings::{
    KVMIO, Xsave, kvm_debugregs, kvm_lapic_state, kvm_msi, kvm_msr_entry, kvm_msrs, kvm_run,
    kvm_sync_regs, kvm_vcpu_events, kvm_xsave,
};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::{ioctl_with_mut_ref, ioctl_with_ref};
use vmm_sys_util::{ioctl_iow_nr, ioctl_iowr_nr};

use super::port::{Change, Port};

ioctl_iowr_nr!(KVM_GET_MSRS, KVMIO, 0x88, kvm_msrs);
ioctl_iow_nr!(KVM_SET_MSRS, KVMIO, 0x89, kvm_msrs);
ioctl_iow_nr!(KVM_SIGNAL_MSI, KVMIO, 0xa5, kvm_msi);

/// The bytes in an XSAVE area with all that the host's processor has, which no vCPU's exceeds.
static XSAVE_SIZE: LazyLock<usize> = LazyLock::new(|| {
    #[allow(unused_unsafe, reason = "the intrinsic is safe only in newer Rust")]
    // SAFETY: every x86-64 processor has CPUID, and any leaf may be read.
    let leaf = unsafe { std::arch::x86_64::__cpuid_count(0xd, 0) };
    leaf.ecx as usize
});

/// A list of one MSR, without the allocation of `kvm_bindings::Msrs`.
#[repr(C)]
#[derive(Default)]
struct OneMsr {
    header: kvm_msrs,
    entry: kvm_msr_entry,
}

/// The descriptors of a vCPU and of its VM.
pub(super) struct Ioctls<'a> {
    pub(super) vcpu: &'a mut VcpuFd,
    pub(super) vm: BorrowedFd<'a>,
}

impl Ioctls<'_> {
    /// The value that KVM read or wrote. `None` if it refused.
    fn transfer_msr(&self, request: u64, index: u32, data: u64) -> io::Result<Option<u64>> {
        let mut list = OneMsr::default();
        (list.header.nmsrs, list.entry.index, list.entry.data) = (1, index, data);
        // SAFETY: `list` is a `kvm_msrs` followed by the one entry that it announces.
        match unsafe { ioctl_with_mut_ref(self.vcpu, request, &mut list) } {
            ..0 => Err(io::Error::last_os_error()),
            done => Ok((done == 1).then_some(list.entry.data)),
        }
    }
}

impl Port for Ioctls<'_> {
    fn run(&mut self) -> &mut kvm_run {
        self.vcpu.get_kvm_run()
    }

    fn registers(&mut self) -> &mut kvm_sync_regs {
        self.vcpu.sync_regs_mut()
    }

    fn events(&self) -> io::Result<kvm_vcpu_events> {
        Ok(self.vcpu.get_vcpu_events()?)
    }

    fn debug_registers(&self) -> io::Result<kvm_debugregs> {
        Ok(self.vcpu.get_debug_regs()?)
    }

    fn msr(&self, index: u32) -> io::Result<Option<u64>> {
        self.transfer_msr(KVM_GET_MSRS(), index, 0)
    }

    fn xapic(&self) -> io::Result<kvm_lapic_state> {
        Ok(self.vcpu.get_lapic()?)
    }

    fn xmm(&self) -> Option<[u128; 16]> {
        // KVM_GET_FPU would return stale bytes for registers in their initial state.
        let extra_words = XSAVE_SIZE
            .saturating_sub(size_of::<kvm_xsave>())
            .div_ceil(4);
        let mut xsave = Xsave::new(extra_words).ok()?;
        // SAFETY: `xsave` has room for every component that the host has.
        unsafe { self.vcpu.get_xsave2(&mut xsave) }.ok()?;
        let area = &xsave.as_fam_struct_ref().xsave.region;
        Some(std::array::from_fn(|number| {
            let words = &area[40 + 4 * number..][..4];
            words
                .iter()
                .rfold(0, |xmm, word| xmm << 32 | u128::from(*word))
        }))
    }

    fn apply(&mut self, change: Change) -> io::Result<bool> {
        match change {
            Change::Msr(index, value) => {
                return Ok(self.transfer_msr(KVM_SET_MSRS(), index, value)?.is_some());
            }
            Change::Msi(message) => {
                // SAFETY: the request reads one `kvm_msi`. It fails only if no APIC takes it.
                return Ok(unsafe { ioctl_with_ref(&self.vm, KVM_SIGNAL_MSI(), message) } > 0);
            }
            Change::Regs(regs) => self.vcpu.set_regs(regs)?,
            Change::Sregs(sregs) => self.vcpu.set_sregs(sregs)?,
            Change::DebugRegs(registers) => self.vcpu.set_debug_regs(registers)?,
            Change::GuestDebug(setup) => self.vcpu.set_guest_debug(setup)?,
            Change::Events(events) => self.vcpu.set_vcpu_events(events)?,
            Change::Nmi => self.vcpu.nmi()?,
            Change::FetchRegisters => {
                self.registers().regs = self.vcpu.get_regs()?;
                self.registers().sregs = self.vcpu.get_sregs()?;
            }
            // Under a debugger's single step this gives a debug exit instead.
            Change::CompleteExit => match self.vcpu.run() {
                Err(error) if error.errno() != libc::EINTR => return Err(error.into()),
                _ => {}
            },
        }
        Ok(true)
    }
}
