// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A stopped KVM vCPU, as the device and the tracer see it.

use std::sync::LazyLock;

use kvm_bindings::{
    KVM_RUN_X86_GUEST_MODE, KVM_RUN_X86_SMM, Xsave, kvm_dtable, kvm_regs, kvm_sync_regs, kvm_xsave,
};
use kvm_ioctls::VcpuFd;

use super::msr;
use crate::guest::{Cpu, Paging, Physical, Table, Vcpu};
use crate::sample::{Registers, Ring};

const MSR_TSC: u32 = 0x10;
const HLT: u8 = 0xf4;

/// The bytes in an XSAVE area with all that the host's processor has, which no vCPU's exceeds.
static XSAVE_SIZE: LazyLock<usize> = LazyLock::new(|| {
    #[allow(unused_unsafe, reason = "the intrinsic is safe only in newer Rust")]
    // SAFETY: every x86-64 processor has CPUID, and any leaf may be read.
    let leaf = unsafe { std::arch::x86_64::__cpuid_count(0xd, 0) };
    leaf.ecx as usize
});

/// Whether the vCPU last stopped in a guest of the guest's own, or in system-management mode.
/// Its addresses then refer to other memory than the VM's.
pub(super) fn is_elsewhere(vcpu: &mut VcpuFd) -> bool {
    u32::from(vcpu.get_kvm_run().flags) & (KVM_RUN_X86_GUEST_MODE | KVM_RUN_X86_SMM) != 0
}

/// Whether KVM holds an exception for the vCPU, which writing its registers would discard.
pub(super) fn has_exception(vcpu: &VcpuFd) -> bool {
    let events = vcpu.get_vcpu_events();
    events.map_or(true, |e| e.exception.injected | e.exception.pending != 0)
}

/// The registers that KVM left in the run structure.
pub(super) fn cpu_of(sync: &kvm_sync_regs) -> Cpu {
    let (r, s): (&kvm_regs, _) = (&sync.regs, &sync.sregs);
    let table = |table: &kvm_dtable| Table {
        base: table.base,
        limit: table.limit.into(),
    };
    let general = [
        r.rax, r.rcx, r.rdx, r.rbx, r.rsp, r.rbp, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11, r.r12,
        r.r13, r.r14, r.r15,
    ];
    Cpu {
        registers: Registers {
            general,
            rflags: r.rflags,
        },
        rip: r.rip,
        ring: Ring::of_selector(s.cs.selector),
        bitness: match (s.cs.l, s.cs.db) {
            (0, 0) => 16,
            (0, _) => 32,
            _ => 64,
        },
        cs_base: if s.cs.l == 0 { s.cs.base } else { 0 },
        fs_base: s.fs.base,
        gs_base: s.gs.base,
        paging: Paging {
            cr0: s.cr0,
            cr3: s.cr3,
            cr4: s.cr4,
            efer: s.efer,
        },
        idt: table(&s.idt),
        gdt: table(&s.gdt),
        ldt: Table {
            base: s.ldt.base,
            limit: s.ldt.limit,
        },
    }
}

pub(super) struct View<'a> {
    fd: &'a VcpuFd,
    memory: &'a dyn Physical,
    cpu: Cpu,
    /// Whether no trace may start.
    off_limits: bool,
}

impl<'a> View<'a> {
    pub(super) fn new(fd: &'a mut VcpuFd, memory: &'a dyn Physical) -> Self {
        let mut cpu = cpu_of(fd.sync_regs_mut());
        let off_limits = is_elsewhere(fd);
        if off_limits {
            // Outside long mode no address translates, so nothing is read or written.
            cpu.paging.efer = 0;
        }
        Self {
            fd,
            memory,
            cpu,
            off_limits,
        }
    }

    /// Keeps the tracer from starting, if `forbidden`.
    pub(super) fn forbid_traces(mut self, forbidden: bool) -> Self {
        self.off_limits |= forbidden;
        self
    }

    /// Whether the last instruction may have been a HLT.
    fn follows_halt(&self) -> bool {
        let (mut byte, before) = ([0], self.cpu.pc().wrapping_sub(1));
        let read = self.linear().read(before, &mut byte, Ring::Kernel);
        self.cpu.ring == Ring::Kernel && read.is_ok() && byte == [HLT]
    }
}

impl Vcpu for View<'_> {
    fn cpu(&self) -> &Cpu {
        &self.cpu
    }

    fn physical(&self) -> &dyn Physical {
        self.memory
    }

    fn msr(&self, index: u32) -> Option<u64> {
        msr::read(self.fd, index).ok()?
    }

    fn xmm(&self) -> Option<[u128; 16]> {
        // KVM_GET_FPU would return stale bytes for registers in their initial state.
        let extra_words = XSAVE_SIZE
            .saturating_sub(size_of::<kvm_xsave>())
            .div_ceil(4);
        let mut xsave = Xsave::new(extra_words).ok()?;
        // SAFETY: `xsave` has room for every component that the host has.
        unsafe { self.fd.get_xsave2(&mut xsave) }.ok()?;
        let area = &xsave.as_fam_struct_ref().xsave.region;
        Some(std::array::from_fn(|number| {
            let words = &area[40 + 4 * number..][..4];
            words
                .iter()
                .rfold(0, |xmm, word| xmm << 32 | u128::from(*word))
        }))
    }

    fn tsc(&self) -> Option<u64> {
        self.msr(MSR_TSC)
    }

    fn is_traceable(&self) -> bool {
        !self.off_limits
            && !self.follows_halt()
            && self.fd.get_vcpu_events().is_ok_and(|events| {
                let exception = events.exception.injected | events.exception.pending;
                exception | events.interrupt.injected | events.nmi.injected == 0
            })
    }
}
