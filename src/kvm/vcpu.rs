// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One vCPU's PMU, and its place in the run loop.

mod service;

use std::sync::Arc;
use std::time::Instant;

use kvm_bindings::{KVM_GUESTDBG_ENABLE, KVM_SYNC_X86_REGS, KVM_SYNC_X86_SREGS, kvm_guest_debug};
use kvm_ioctls::{VcpuExit, VcpuFd};
use vm_memory::GuestAddressSpace;

use self::service::{Core, Work};
use super::debug::INJECTIONS;
use super::doorbell::Doorbell;
use super::error::{Action, Error};
use super::vm::Shared;
use super::{Counters, VcpuState, msr};
use crate::device::Device;
use crate::sampling::Stop;
use crate::stats::Stats;
use crate::sys::Kick;

const MSR_MISC_ENABLE: u32 = 0x1a0;
const SYNC_REGS: u64 = (KVM_SYNC_X86_REGS | KVM_SYNC_X86_SREGS) as u64;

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

/// The PMU of one vCPU. See the [crate's example](crate#embedding).
///
/// Every method that takes a `VcpuFd` must get the one that the PMU was created for.
pub struct VcpuPmu<M> {
    memory: M,
    shared: Arc<Shared>,
    core: Core,
    doorbell: Arc<Doorbell>,
    tsc_khz: u32,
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

// SAFETY: no method takes `&self`, so a shared reference gives access to nothing.
unsafe impl<M: Sync> Sync for VcpuPmu<M> {}

impl<M: GuestAddressSpace> VcpuPmu<M> {
    pub(super) fn new(shared: Arc<Shared>, vcpu: &VcpuFd, memory: M) -> Result<Self, Error> {
        Ok(Self {
            memory,
            core: Core::new(Arc::clone(&shared)),
            doorbell: Doorbell::new(vcpu).action("map the vCPU's run structure")?,
            tsc_khz: vcpu.get_tsc_khz().action("read the TSC's frequency")?,
            work: None,
            requested: 0,
            synced: false,
            unfinished: false,
            stale: true,
            unannounced: true,
            shared,
        })
    }

    /// Attaches the PMU to the calling thread, which is to run the vCPU.
    ///
    /// The thread must not block [`Config::kick_signal`](crate::Config::kick_signal). To move a
    /// vCPU to another thread, [settle](Self::settle) it and call this there.
    pub fn bind_thread(&mut self) -> Result<(), Error> {
        let kick = Kick::of_this_thread(self.shared.config.kick_signal);
        let driver = self.shared.driver(kick, self.tsc_khz)?;
        if !std::mem::replace(&mut self.stale, true) {
            self.core.driver.suspend(&mut self.core.device);
        }
        self.core.bind(kick, driver)?;
        self.doorbell.bind();
        Ok(())
    }

    /// Serves the last exit, and readies the vCPU. Call it just before each `VcpuFd::run`.
    pub fn before_run(&mut self, vcpu: &mut VcpuFd) -> Result<(), Error> {
        if !self.doorbell.is_bound() {
            return Err(Error::NotBound);
        }
        if std::mem::take(&mut self.unannounced) {
            let misc = msr::read(vcpu, MSR_MISC_ENABLE).action("read IA32_MISC_ENABLE")?;
            let misc = self.shared.profile.misc_enable(misc.unwrap_or(0));
            msr::write(vcpu, MSR_MISC_ENABLE, misc).action("write IA32_MISC_ENABLE")?;
        }
        match self.work.take() {
            Some(Work::Look(Stop::Kick)) => {
                let rung = self.doorbell.answer();
                if std::mem::take(&mut self.stale) {
                    self.serve(Work::Look(Stop::Pause), vcpu)?;
                }
                if rung {
                    self.serve(Work::Look(Stop::Kick), vcpu)?;
                }
            }
            Some(work) => self.serve(work, vcpu)?,
            None => {}
        }

        // Copying the registers out slows every exit, so only a guest that profiles pays for it.
        self.synced = self.request_registers(vcpu, self.core.trap.is_armed());
        self.doorbell.insist();
        if self.stale {
            self.doorbell.bar();
            return Ok(());
        }
        self.core.entering()
    }

    /// Returns whether KVM will copy the registers out, for us or for the VMM.
    fn request_registers(&mut self, vcpu: &mut VcpuFd, wanted: bool) -> bool {
        let valid = &mut vcpu.get_kvm_run().kvm_valid_regs;
        *valid &= !self.requested;
        self.requested = if wanted { SYNC_REGS & !*valid } else { 0 };
        *valid |= self.requested;
        *valid & SYNC_REGS == SYNC_REGS
    }

    /// Says whose exit `VcpuFd::run` has just returned. Call it with every result, errors too.
    pub fn handle_exit(&mut self, exit: &Result<VcpuExit<'_>, kvm_ioctls::Error>) -> Claim {
        self.unfinished = false;
        let ours = |index| self.shared.profile.owns_msr(index);
        self.work = match exit {
            Ok(VcpuExit::X86Rdmsr(read)) if ours(read.index) => Some(Work::Read(read.index)),
            Ok(VcpuExit::X86Wrmsr(write)) if ours(write.index) => {
                Some(Work::Write(write.index, write.data))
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

    fn serve(&mut self, work: Work, vcpu: &mut VcpuFd) -> Result<(), Error> {
        if !std::mem::replace(&mut self.synced, true) {
            service::flush_registers(vcpu)?;
            vcpu.sync_regs_mut().regs = vcpu.get_regs().action("read the registers")?;
            vcpu.sync_regs_mut().sregs = vcpu.get_sregs().action("read the registers")?;
        }
        self.unfinished |= matches!(work, Work::Read(_) | Work::Write(..));
        self.core.serve(work, vcpu, &*self.memory.memory())
    }

    /// Makes KVM's state whole: finishes a trap that is half done, and settles a trace.
    ///
    /// Call it before you read or write the vCPU's registers yourself, from any thread, once the
    /// VMM's own last exit is complete. A pause that touches no register does not need it.
    pub fn settle(&mut self, vcpu: &mut VcpuFd) -> Result<(), Error> {
        match self.work.take() {
            Some(Work::Look(_)) | None => {}
            Some(work) => self.serve(work, vcpu)?,
        }
        self.request_registers(vcpu, false);
        if std::mem::take(&mut self.unfinished) {
            self.doorbell.bar();
            // Under a debugger's single step this gives a debug exit instead.
            match vcpu.run() {
                Err(error) if error.errno() != libc::EINTR => {
                    return Err(error).action("complete an MSR access");
                }
                _ => {}
            }
        }
        if !std::mem::replace(&mut self.stale, true) {
            self.synced = false;
            self.serve(Work::Look(Stop::Pause), vcpu)?;
        }
        service::flush_registers(vcpu)
    }

    /// [Settles](Self::settle) the vCPU and returns its PMU's state.
    ///
    /// Settling may raise an interrupt or write a record, so save KVM's state and the last dirty
    /// pages after it. The vCPU may run on afterwards.
    pub fn save(&mut self, vcpu: &mut VcpuFd) -> Result<VcpuState, Error> {
        self.settle(vcpu)?;
        let device = self.core.device.state(self.core.driver.source());
        Ok(VcpuState { device })
    }

    /// Takes on a saved state. A refused one changes nothing.
    ///
    /// It may come before or after [`bind_thread`](Self::bind_thread), and before or after KVM's
    /// own state is restored. [Settle](Self::settle) a vCPU that has already run first.
    pub fn restore(&mut self, state: &VcpuState) -> Result<(), Error> {
        self.core.restore(state)?;
        self.work.take_if(|work| matches!(work, Work::Look(_)));
        self.stale = true;
        Ok(())
    }

    /// Returns the PMU to its power-on state. [Settle](Self::settle) the vCPU first.
    ///
    /// An INIT needs no call: it leaves a processor's PMU as it is.
    pub fn reset(&mut self) -> Result<(), Error> {
        let device = Device::new(self.shared.profile).state(&mut crate::counting::Unbound);
        self.unannounced = true;
        self.restore(&VcpuState { device })
    }

    /// Use this in place of `VcpuFd::set_guest_debug`, which would remove the RDPMC trap. It
    /// [settles](Self::settle) the vCPU.
    ///
    /// The debugger keeps its register numbers, and its exits are [`Claim::NotMine`]. While it is
    /// enabled counters run, but samples that need the tracer are dropped. A single step over
    /// RDPMC also runs the next instruction.
    ///
    /// A setup with four hardware breakpoints is refused. So is any under [`Counters::Exact`],
    /// which needs the debug registers for every count.
    pub fn set_guest_debug(
        &mut self,
        vcpu: &mut VcpuFd,
        setup: &kvm_guest_debug,
    ) -> Result<(), Error> {
        if setup.control & KVM_GUESTDBG_ENABLE != 0 && self.shared.offer.counters == Counters::Exact
        {
            return Err(Error::DebugConflict("the exact source would lose counts"));
        }
        self.settle(vcpu)?;
        self.core.debug.set_debugger(setup)?;
        self.core.apply_debug(vcpu)?;
        match setup.control & INJECTIONS {
            0 => Ok(()),
            injection => self
                .core
                .debug
                .raise(vcpu, injection)
                .action("raise a debug exception"),
        }
    }

    /// Totals since the PMU was created.
    pub fn stats(&mut self) -> Stats {
        self.core.stats()
    }
}

impl<M> Drop for VcpuPmu<M> {
    fn drop(&mut self) {
        self.doorbell.retire();
    }
}
