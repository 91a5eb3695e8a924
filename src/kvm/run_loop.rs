// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Follows the VMM's run loop: which exit is ours, and when the vCPU's registers can be trusted.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use kvm_bindings::{KVM_GUESTDBG_ENABLE, kvm_guest_debug};
use kvm_ioctls::VcpuExit;
use vm_memory::GuestMemory;

use super::config::Counters;
use super::debug::INJECTIONS;
use super::doorbell::Doorbell;
use super::entries::Entries;
use super::error::{Action, Error};
use super::port::{Change, Port, REGS, SREGS};
use super::service::{Core, Work};
use super::shared::Shared;
use super::state::VcpuState;
use crate::counting::Unbound;
use crate::device::Device;
use crate::guest::{Physical, PmuAccess};
use crate::sampling::Stop;
use crate::sys::Kick;

const MSR_MISC_ENABLE: u32 = 0x1a0;
const SYNC_REGS: u64 = REGS | SREGS;

/// Whose exit it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub enum Claim {
    /// The PMU's. The VMM has nothing to do but go round its loop.
    Mine,
    /// The VMM's, as if there were no PMU. `EINTR` always is, whoever caused it.
    NotMine,
}

/// A [`VcpuPmu`](crate::VcpuPmu) on any [`Port`]. Its methods are documented there.
pub(super) struct RunLoop {
    shared: Arc<Shared>,
    pub(super) core: Core,
    #[cfg(feature = "tracer")]
    pub(super) bursts: super::burst::Bursts,
    doorbell: Arc<Doorbell>,
    tsc_khz: u32,
    /// Only where the source needs them.
    pub(super) entries: Option<Entries>,
    /// The last exit, which `before_run` has yet to serve.
    work: Option<Work>,
    /// The bits of `kvm_valid_regs` that are set only for us.
    requested: u64,
    /// Whether the run structure holds the vCPU's registers.
    synced: bool,
    /// Whether KVM has yet to complete an MSR access that we have answered.
    unfinished: bool,
    /// Whether anything may have changed the vCPU's state since we saw it. The vCPU then stays out
    /// of the guest for one `KVM_RUN`, which shows us that state.
    stale: bool,
    /// Whether IA32_MISC_ENABLE has yet to tell of the PMU.
    unannounced: bool,
}

impl RunLoop {
    pub(super) fn new(shared: Arc<Shared>, doorbell: Arc<Doorbell>, tsc_khz: u32) -> Self {
        Self {
            core: Core::new(Arc::clone(&shared)),
            #[cfg(feature = "tracer")]
            bursts: super::burst::Bursts::new(tsc_khz, shared.host.trap_cost),
            doorbell,
            tsc_khz,
            entries: None,
            work: None,
            requested: 0,
            synced: false,
            unfinished: false,
            stale: true,
            unannounced: true,
            shared,
        }
    }

    pub(super) fn bind_thread(&mut self) -> Result<(), Error> {
        let kick = Kick::of_this_thread(self.shared.config.kick_signal);
        let driver = self
            .shared
            .driver(kick, self.tsc_khz, self.entries.clone())?;
        if !std::mem::replace(&mut self.stale, true) {
            self.core.driver.suspend(&mut self.core.device);
        }
        self.core.bind(kick, driver)?;
        self.doorbell.bind();
        Ok(())
    }

    /// `memory` is called only if there is an exit to serve.
    pub(super) fn before_run<P: Deref<Target: GuestMemory + Sized>>(
        &mut self,
        port: &mut dyn Port,
        memory: impl FnOnce() -> P,
    ) -> Result<(), Error> {
        if !self.doorbell.is_bound() {
            return Err(Error::NotBound);
        }
        if std::mem::take(&mut self.unannounced) {
            let misc = port.msr(MSR_MISC_ENABLE).action("read IA32_MISC_ENABLE")?;
            let misc = self.shared.profile.misc_enable(misc.unwrap_or(0));
            port.apply(Change::Msr(MSR_MISC_ENABLE, misc))
                .action("write IA32_MISC_ENABLE")?;
        }
        match self.work.take() {
            Some(Work::Look(Stop::Kick)) => {
                let (rung, memory) = (self.doorbell.answer(), memory());
                if std::mem::take(&mut self.stale) {
                    self.serve(Work::Look(Stop::Pause), port, &*memory)?;
                }
                if rung {
                    self.serve(Work::Look(Stop::Kick), port, &*memory)?;
                }
            }
            Some(work) => {
                let memory = memory();
                self.serve(work, port, &*memory)?;
                #[cfg(feature = "tracer")]
                self.burst(port, &*memory)?;
            }
            None => {}
        }

        // Copying the registers out slows every exit, so only a guest that profiles pays for it.
        self.synced = self.request_registers(port, self.core.trap.is_armed());
        self.doorbell.insist();
        if self.stale {
            self.doorbell.bar();
            return Ok(());
        }
        self.core.entering()
    }

    /// Carries the vCPU through the accesses that follow the one just served, where that pays.
    #[cfg(feature = "tracer")]
    fn burst(&mut self, port: &mut dyn Port, memory: &impl GuestMemory) -> Result<(), Error> {
        use super::pmi::{X2APIC_LVTPC, has_x2apic};
        use super::view::{View, set_registers};
        use crate::guest::Vcpu;
        use crate::trace::after_wrmsr;

        let core = &mut self.core;
        let Some(access) = core.served.take() else {
            return Ok(());
        };
        if !self.shared.config.bursts
            || self.stale
            || core.debug.is_watched()
            || port.is_elsewhere()
        {
            return Ok(());
        }
        let mut cpu = *View::new(port, memory).cpu();
        if !self.bursts.starts_after(access, &cpu, &core.device) {
            return Ok(());
        }
        // KVM retires a WRMSR by moving RIP past it. Most bursts end after the very WRMSR that they
        // began with, as kernels have one function for all. That saves a call to KVM.
        let trap = cpu.rip;
        let following = (self.unfinished && matches!(access, PmuAccess::Wrmsr(..)))
            .then(|| after_wrmsr(&cpu, memory))
            .flatten();
        match following {
            Some(rip) => cpu.rip = rip,
            None => {
                self.finish_first_access(port)?;
                cpu = *View::new(port, memory).cpu();
            }
        }
        let (core, x2apic) = (&mut self.core, has_x2apic(port));
        let (view, source) = (View::new(port, memory), core.driver.source());
        let burst = (self.bursts).run(&view, cpu, x2apic, memory, &mut core.device, source);
        if following != Some(burst.cpu.rip) {
            self.finish_first_access(port)?;
        }
        if let Some(value) = burst.lvtpc {
            port.apply(Change::Msr(X2APIC_LVTPC, value))
                .action("write the APIC's entry for the PMI")?;
        }
        set_registers(port.regs_mut(), burst.cpu.rip, &burst.cpu.registers);
        self.core.after_burst(burst.traps, port, memory)?;
        if self.unfinished {
            port.regs_mut().rip = trap;
        }
        Ok(())
    }

    /// Retires the access that has started a burst, after which the vCPU is to run on.
    #[cfg(feature = "tracer")]
    fn finish_first_access(&mut self, port: &mut dyn Port) -> Result<(), Error> {
        self.request_registers(port, true);
        self.finish_access(port)?;
        self.doorbell.unbar();
        Ok(())
    }

    /// Has KVM retire an MSR access that we have answered, without entering the guest.
    fn finish_access(&mut self, port: &mut dyn Port) -> Result<(), Error> {
        if std::mem::take(&mut self.unfinished) {
            self.doorbell.bar();
            port.apply(Change::CompleteExit)
                .action("complete an MSR access")?;
        }
        Ok(())
    }

    /// Returns whether KVM will copy the registers out, for us or for the VMM.
    fn request_registers(&mut self, port: &mut dyn Port, wanted: bool) -> bool {
        let valid = &mut port.run().kvm_valid_regs;
        *valid &= !self.requested;
        self.requested = if wanted { SYNC_REGS & !*valid } else { 0 };
        *valid |= self.requested;
        *valid & SYNC_REGS == SYNC_REGS
    }

    pub(super) fn handle_exit(&mut self, exit: &Result<VcpuExit<'_>, kvm_ioctls::Error>) -> Claim {
        self.unfinished = false;
        let ours = |index| self.shared.profile.owns_msr(index);
        self.work = match exit {
            Ok(VcpuExit::X86Rdmsr(read)) if ours(read.index) => {
                Some(Work::Msr(PmuAccess::Rdmsr(read.index)))
            }
            Ok(VcpuExit::X86Wrmsr(write)) if ours(write.index) => {
                Some(Work::Msr(PmuAccess::Wrmsr(write.index, write.data)))
            }
            Ok(VcpuExit::Debug(debug)) if !self.core.debug.is_embedders(debug) => {
                Some(Work::Debug(debug.dr6))
            }
            Ok(VcpuExit::Debug(_)) => {
                // The debugger may change the registers, or have stopped the vCPU at the trap.
                self.synced = false;
                Some(Work::Look(Stop::Pause))
            }
            Err(error) if error.errno() == libc::EINTR => Some(Work::Look(Stop::Kick)),
            _ => None,
        };
        if self.work.is_some() || self.core.is_active() {
            self.core.exited(Instant::now());
        }
        match self.work {
            Some(Work::Look(_)) | None => Claim::NotMine,
            Some(_) => Claim::Mine,
        }
    }

    fn serve(
        &mut self,
        work: Work,
        port: &mut dyn Port,
        memory: &dyn Physical,
    ) -> Result<(), Error> {
        if !std::mem::replace(&mut self.synced, true) {
            port.flush_registers()?;
            port.apply(Change::FetchRegisters)
                .action("read the registers")?;
        }
        self.unfinished |= matches!(work, Work::Msr(_));
        self.core.serve(work, port, memory)
    }

    pub(super) fn settle(
        &mut self,
        port: &mut dyn Port,
        memory: &dyn Physical,
    ) -> Result<(), Error> {
        match self.work.take() {
            Some(Work::Look(_)) | None => {}
            Some(work) => self.serve(work, port, memory)?,
        }
        self.request_registers(port, false);
        self.finish_access(port)?;
        if !std::mem::replace(&mut self.stale, true) {
            self.synced = false;
            self.serve(Work::Look(Stop::Pause), port, memory)?;
        }
        port.flush_registers()
    }

    pub(super) fn save(
        &mut self,
        port: &mut dyn Port,
        memory: &dyn Physical,
    ) -> Result<VcpuState, Error> {
        self.settle(port, memory)?;
        let device = self.core.device.state(self.core.driver.source());
        Ok(VcpuState { device })
    }

    pub(super) fn restore(&mut self, state: &VcpuState) -> Result<(), Error> {
        self.core.restore(state)?;
        self.work.take_if(|work| matches!(work, Work::Look(_)));
        self.stale = true;
        Ok(())
    }

    pub(super) fn reset(&mut self) -> Result<(), Error> {
        let device = Device::new(self.shared.profile).state(&mut Unbound);
        self.unannounced = true;
        self.restore(&VcpuState { device })
    }

    pub(super) fn set_guest_debug(
        &mut self,
        port: &mut dyn Port,
        memory: &dyn Physical,
        setup: &kvm_guest_debug,
    ) -> Result<(), Error> {
        if setup.control & KVM_GUESTDBG_ENABLE != 0 && self.shared.offer.counters == Counters::Exact
        {
            return Err(Error::DebugConflict("the exact source would lose counts"));
        }
        self.settle(port, memory)?;
        self.core.debug.set_debugger(setup)?;
        self.core.apply_debug(port)?;
        match setup.control & INJECTIONS {
            0 => Ok(()),
            injection => (self.core.debug.raise(port, injection)).action("raise a debug exception"),
        }
    }
}

impl Drop for RunLoop {
    fn drop(&mut self) {
        self.doorbell.retire();
        self.core.stats();
    }
}
