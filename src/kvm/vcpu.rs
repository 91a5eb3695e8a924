// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One vCPU's PMU, and its place in the run loop.

mod service;

use std::sync::Arc;
use std::time::Instant;

use kvm_bindings::{KVM_SYNC_X86_REGS, KVM_SYNC_X86_SREGS, kvm_guest_debug};
use kvm_ioctls::{VcpuExit, VcpuFd};
use vm_memory::GuestAddressSpace;

use self::service::{Core, Work};
use super::doorbell::Doorbell;
use super::error::{Action, Error};
use super::vm::Shared;
use super::{VcpuState, msr};
use crate::device::Device;
use crate::source::{Kick, Stop};
use crate::stats::Stats;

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
}

impl<M: GuestAddressSpace> VcpuPmu<M> {
    pub(super) fn new(shared: Arc<Shared>, vcpu: &VcpuFd, memory: M) -> Result<Self, Error> {
        let misc = msr::read(vcpu, MSR_MISC_ENABLE).action("read IA32_MISC_ENABLE")?;
        let misc = shared.profile.misc_enable(misc.unwrap_or(0));
        msr::write(vcpu, MSR_MISC_ENABLE, misc).action("write IA32_MISC_ENABLE")?;
        Ok(Self {
            memory,
            core: Core::new(Arc::clone(&shared)),
            doorbell: Doorbell::new(vcpu).action("map the vCPU's run structure")?,
            tsc_khz: vcpu.get_tsc_khz().action("read the TSC's frequency")?,
            work: shared
                .config
                .hold_rdpmc_trap
                .then_some(Work::Look(Stop::Pause)),
            requested: 0,
            synced: false,
            unfinished: false,
            shared,
        })
    }

    /// Attaches the PMU to the calling thread, which is to run the vCPU.
    ///
    /// The thread must not block [`Config::kick_signal`](crate::Config::kick_signal).
    pub fn bind_thread(&mut self) -> Result<(), Error> {
        let kick = Kick::of_this_thread(self.shared.config.kick_signal);
        let driver = self.shared.driver(kick, self.tsc_khz)?;
        self.core.bind(kick, driver)?;
        self.doorbell.bind();
        if self.core.trap.is_armed() {
            self.work.get_or_insert(Work::Look(Stop::Pause));
        }
        Ok(())
    }

    /// Serves the last exit, and readies the vCPU. Call it just before each `VcpuFd::run`.
    pub fn before_run(&mut self, vcpu: &mut VcpuFd) -> Result<(), Error> {
        if !self.doorbell.is_bound() {
            return Err(Error::NotBound);
        }
        if matches!(self.work, Some(Work::Look(Stop::Kick))) && !self.doorbell.answer() {
            self.work = None;
        }
        self.serve(vcpu)?;

        // Copying the registers out slows every exit, so only a guest that profiles pays for it.
        let valid = &mut vcpu.get_kvm_run().kvm_valid_regs;
        *valid &= !self.requested;
        self.requested = if self.core.trap.is_armed() {
            SYNC_REGS & !*valid
        } else {
            0
        };
        *valid |= self.requested;
        self.synced = *valid & SYNC_REGS == SYNC_REGS;

        self.doorbell.insist();
        self.core.entering()
    }

    /// Says whose exit `VcpuFd::run` has just returned. Call it with every result, errors too.
    pub fn handle_exit(&mut self, exit: &Result<VcpuExit<'_>, kvm_ioctls::Error>) -> Claim {
        self.core.exited(Instant::now());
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
            Err(error) if error.errno() == libc::EINTR => Some(Work::Look(Stop::Kick)),
            _ => None,
        };
        match self.work {
            Some(Work::Look(_)) | None => Claim::NotMine,
            Some(_) => Claim::Mine,
        }
    }

    fn serve(&mut self, vcpu: &mut VcpuFd) -> Result<(), Error> {
        let Some(work) = self.work.take() else {
            return Ok(());
        };
        if !std::mem::replace(&mut self.synced, true) {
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
        if !matches!(self.work, Some(Work::Look(_))) {
            self.serve(vcpu)?;
        }
        if std::mem::take(&mut self.unfinished) {
            self.doorbell.ring();
            match vcpu.run() {
                Err(error) if error.errno() != libc::EINTR => {
                    return Err(error).action("complete an MSR access");
                }
                _ => {}
            }
        }
        service::flush_registers(vcpu)?;
        (self.work, self.synced) = (Some(Work::Look(Stop::Pause)), false);
        self.serve(vcpu)?;
        service::flush_registers(vcpu)?;
        (self.work, self.synced) = (Some(Work::Look(Stop::Pause)), false);
        Ok(())
    }

    /// [Settles](Self::settle) the vCPU and returns its PMU's state. Save KVM's own state after it.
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
        (self.work, self.synced) = (Some(Work::Look(Stop::Pause)), false);
        Ok(())
    }

    /// Returns the PMU to its power-on state. [Settle](Self::settle) the vCPU first.
    ///
    /// An INIT needs no call: it leaves a processor's PMU as it is.
    pub fn reset(&mut self) -> Result<(), Error> {
        let device = Device::new(self.shared.profile).state(&mut crate::source::Unbound);
        self.restore(&VcpuState { device })
    }

    /// Use this in place of `VcpuFd::set_guest_debug`, which would remove the RDPMC trap.
    ///
    /// The debugger keeps its register numbers, and its exits are [`Claim::NotMine`]. It may use
    /// three hardware breakpoints. While it is enabled, counters run but no sample is taken.
    pub fn set_guest_debug(
        &mut self,
        vcpu: &mut VcpuFd,
        setup: &kvm_guest_debug,
    ) -> Result<(), Error> {
        self.settle(vcpu)?;
        self.core.debug.set_debugger(setup)?;
        self.doorbell.ring();
        self.settle(vcpu)
    }

    /// Totals since the PMU was created.
    pub fn stats(&mut self) -> Stats {
        self.core.stats()
    }
}

impl<M> Drop for VcpuPmu<M> {
    fn drop(&mut self) {
        self.doorbell.unbind();
    }
}
