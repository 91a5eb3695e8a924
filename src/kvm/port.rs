// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! All that serving an exit needs of KVM, so that tests can stand in for it.

use std::io;

use kvm_bindings::{
    KVM_RUN_X86_GUEST_MODE, KVM_RUN_X86_SMM, KVM_SYNC_X86_REGS, KVM_SYNC_X86_SREGS, kvm_debugregs,
    kvm_guest_debug, kvm_lapic_state, kvm_msi, kvm_regs, kvm_run, kvm_sregs, kvm_sync_regs,
    kvm_vcpu_events,
};

use super::error::{Action, Error};

/// The bits of `kvm_valid_regs` and `kvm_dirty_regs` for the general and the system registers.
pub(super) const REGS: u64 = KVM_SYNC_X86_REGS as u64;
pub(super) const SREGS: u64 = KVM_SYNC_X86_SREGS as u64;

/// A decision about a vCPU.
#[derive(Clone, Copy, Debug)]
pub(super) enum Change<'a> {
    /// Writes one of KVM's own MSRs.
    Msr(u32, u64),
    Regs(&'a kvm_regs),
    Sregs(&'a kvm_sregs),
    /// Writes the guest's own debug registers.
    DebugRegs(&'a kvm_debugregs),
    GuestDebug(&'a kvm_guest_debug),
    Events(&'a kvm_vcpu_events),
    Nmi,
    Msi(&'a kvm_msi),
    /// Copies the registers into the run structure.
    FetchRegisters,
    /// Lets KVM complete the last exit. `immediate_exit` has to keep the vCPU out of the guest.
    CompleteExit,
}

/// A stopped vCPU.
pub(super) trait Port {
    /// The structure that KVM shares with us, and the copy of the registers in it.
    fn run(&mut self) -> &mut kvm_run;
    fn registers(&mut self) -> &mut kvm_sync_regs;

    fn events(&self) -> io::Result<kvm_vcpu_events>;
    fn debug_registers(&self) -> io::Result<kvm_debugregs>;
    /// One of KVM's own MSRs. `None` if KVM refuses it.
    fn msr(&self, index: u32) -> io::Result<Option<u64>>;
    fn xapic(&self) -> io::Result<kvm_lapic_state>;
    fn xmm(&self) -> Option<[u128; 16]>;

    /// Returns false if KVM refused the MSR, or if no APIC took the message.
    fn apply(&mut self, change: Change) -> io::Result<bool>;
}

impl dyn Port + '_ {
    /// Whether the vCPU last stopped in a guest of the guest's own, or in system-management mode.
    /// Its addresses then refer to other memory than the VM's.
    pub(super) fn is_elsewhere(&mut self) -> bool {
        u32::from(self.run().flags) & (KVM_RUN_X86_GUEST_MODE | KVM_RUN_X86_SMM) != 0
    }

    /// Whether KVM holds an exception for the vCPU, which writing its registers would discard.
    pub(super) fn has_exception(&self) -> bool {
        (self.events()).map_or(true, |e| e.exception.injected | e.exception.pending != 0)
    }

    /// The general registers, which KVM will take back at the next run.
    pub(super) fn regs_mut(&mut self) -> &mut kvm_regs {
        self.run().kvm_dirty_regs |= REGS;
        &mut self.registers().regs
    }

    /// The same for the system registers.
    pub(super) fn sregs_mut(&mut self) -> &mut kvm_sregs {
        self.run().kvm_dirty_regs |= SREGS;
        &mut self.registers().sregs
    }

    /// Writes changed registers to KVM now, rather than at the next run.
    pub(super) fn flush_registers(&mut self) -> Result<(), Error> {
        if self.run().kvm_dirty_regs & (REGS | SREGS) == 0 {
            return Ok(());
        }
        let kvm_sync_regs { regs, sregs, .. } = *self.registers();
        for (bit, change) in [(REGS, Change::Regs(&regs)), (SREGS, Change::Sregs(&sregs))] {
            if self.run().kvm_dirty_regs & bit != 0 {
                self.apply(change).action("write the registers")?;
                self.run().kvm_dirty_regs &= !bit;
            }
        }
        Ok(())
    }
}
