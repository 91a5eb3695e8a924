// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Serves a vCPU's exits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvm_bindings::kvm_sregs;

use super::debug::{DR6_BS, Debug};
use super::detour;
use super::error::{Action, Error};
use super::pmi;
use super::port::{Change, Port};
use super::rdpmc::{Rdpmc, Trap};
use super::shared::Shared;
use super::state::VcpuState;
use super::view::View;
use crate::counting::{Driver, Unbound};
use crate::device::Device;
use crate::guest::{Physical, PmuAccess, Vcpu};
use crate::sample::Ring;
use crate::sampling::Stop;
use crate::spec::x86::{RFLAGS_RF, RFLAGS_TF};
use crate::stats::{Stats, StatsHandle};
use crate::sys::{Kick, Timer};
use crate::trace::Watch;

/// How often a guest that uses its PMU is looked at: for its own breakpoints, its IDT, a trace that
/// went astray, and the end of that use.
const LOOK_INTERVAL: Duration = Duration::from_millis(25);
const LOOK_SLACK: Duration = Duration::from_millis(5);
/// About how long a vCPU runs the translator's copy before its interrupts are let in.
const DETOUR_TIME: Duration = Duration::from_millis(16);
const INT1: u8 = 0xf1;

/// An exit to serve.
#[derive(Clone, Copy, Debug)]
pub(super) enum Work {
    Msr(PmuAccess),
    /// With DR6.
    Debug(u64),
    Look(Stop),
}

/// A vCPU's device, its source, and its share of the debug registers.
pub(super) struct Core {
    shared: Arc<Shared>,
    pub(super) device: Device,
    pub(super) driver: Box<dyn Driver>,
    pub(super) debug: Debug,
    pub(super) trap: Trap,
    /// The access that the last exit has served, if nothing has to reach the guest after it.
    pub(super) served: Option<PmuAccess>,
    /// While the vCPU is on a detour, its own system registers, and when it has to be back.
    detour: Option<(kvm_sregs, Instant)>,
    /// The driver that knows the way back from that, if another has taken its place.
    former: Option<Box<dyn Driver>>,
    alarm: Option<Timer>,
    alarm_at: Option<Instant>,
    looked: Instant,
    /// When the vCPU last stopped.
    now: Instant,
    stats: Stats,
    pub(super) published: StatsHandle,
}

impl Core {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let now = Instant::now();
        Self {
            device: Device::new(shared.profile),
            driver: Box::new(Unbound),
            debug: Debug::new(shared.warnings.clone()),
            trap: Trap::new(shared.config.hold_rdpmc_trap, !shared.has_debug_store()),
            served: None,
            detour: None,
            former: None,
            alarm: None,
            alarm_at: None,
            looked: now,
            now,
            stats: Stats::default(),
            published: StatsHandle::default(),
            shared,
        }
    }

    /// Moves the device onto `driver`.
    pub(super) fn bind(&mut self, kick: Kick, mut driver: Box<dyn Driver>) -> Result<(), Error> {
        self.alarm = Some(Timer::new(kick).action("create a timer")?);
        self.alarm_at = None;
        self.stats();
        let state = self.device.state(self.driver.source());
        self.device = Device::from_state(self.shared.profile, &state, driver.source())?;
        let former = std::mem::replace(&mut self.driver, driver);
        if self.detour.is_some() {
            self.former.get_or_insert(former);
        }
        self.debug.watch = Watch::default();
        Ok(())
    }

    pub(super) fn restore(&mut self, state: &VcpuState) -> Result<(), Error> {
        let profile = self.shared.profile;
        Device::from_state(profile, &state.device, &mut Unbound)?;
        self.stats();
        self.device.reset(self.driver.source());
        self.device = Device::from_state(profile, &state.device, self.driver.source())?;
        // The guest may have been saved between disabling a counter and reading it.
        self.trap.arm();
        Ok(())
    }

    /// Brings the totals up to date, for their handles too.
    pub(super) fn stats(&mut self) -> Stats {
        let tally = self.device.take_tally();
        self.stats.samples += tally.samples;
        self.stats.repeated += tally.repeated;
        self.stats.dropped = self.stats.dropped.saturating_add(tally.dropped);
        self.stats += self.driver.take_stats();
        self.published.publish(self.stats);
        self.stats
    }

    pub(super) fn exited(&mut self, now: Instant) {
        self.now = now;
        self.driver.exited(now);
    }

    /// Whether the guest has used its PMU lately. Until it does, nothing reads the time.
    pub(super) fn is_active(&self) -> bool {
        self.trap.is_armed() || self.alarm_at.is_some()
    }

    pub(super) fn entering(&mut self) -> Result<(), Error> {
        if !self.is_active() {
            return Ok(());
        }
        let now = Instant::now();
        let wanted = self.trap.is_armed().then(|| match &self.detour {
            Some((_, end)) => now.max(*end),
            None => self.looked.max(now - LOOK_INTERVAL) + LOOK_INTERVAL,
        });
        let close = (self.alarm_at.zip(wanted)).is_some_and(|(at, wanted)| {
            // An early alarm can wait for a later exit to move it, but after a look none may come.
            self.looked <= self.now && (now + LOOK_SLACK..wanted).contains(&at)
                || at.max(wanted) - at.min(wanted) < LOOK_SLACK
                || at <= now && wanted <= now
        });
        if let Some(alarm) = self.alarm.as_ref().filter(|_| !close) {
            alarm.set(wanted.map(|at| at - now)).action("set a timer")?;
            self.alarm_at = wanted;
        }
        self.driver
            .entering(now)
            .action("pace the guest's counters")
    }

    pub(super) fn serve(
        &mut self,
        work: Work,
        port: &mut dyn Port,
        memory: &dyn Physical,
    ) -> Result<(), Error> {
        let mut owed = None;
        self.served = None;
        let arrived = matches!(work, Work::Debug(_));
        if arrived && self.extend_detour(port, memory) {
            self.stats.exits.debug += 1;
            return Ok(());
        }
        self.end_detour(arrived, port, memory)?;
        if !port.is_elsewhere() {
            let view = View::new(port, memory);
            let thorough = matches!(work, Work::Look(_));
            self.trap
                .track(self.now, view.cpu(), &view.linear(), thorough);
        }
        let why = match work {
            Work::Msr(access) => self.access(port, access)?,
            Work::Debug(dr6) => {
                owed = self.guest_share(dr6, port, memory)?;
                if self.emulate_rdpmc(port, memory, &mut owed) {
                    self.stats.exits.rdpmc += 1;
                } else {
                    self.stats.exits.debug += 1;
                    if !self.debug.watch.block_interrupts
                        && port.registers().sregs.cs.selector & 3 == 0
                    {
                        self.debug.learn_in_time(port)?;
                    }
                }
                Stop::Breakpoint
            }
            Work::Look(why) => {
                // A trace must not start by stepping over the trap.
                if self.emulate_rdpmc(port, memory, &mut owed) {
                    self.stats.exits.rdpmc += 1;
                } else {
                    self.stats.exits.kick += u64::from(why == Stop::Kick);
                }
                self.look(port, memory, why)?;
                why
            }
        };
        self.follow_up(why, owed, port, memory)?;
        if matches!(work, Work::Look(_)) {
            self.stats();
        }
        Ok(())
    }

    /// Whether the vCPU is in the translator's copy, and goes on there.
    fn extend_detour(&mut self, port: &mut dyn Port, memory: &dyn Physical) -> bool {
        let next = (self.detour.as_ref())
            .and_then(|_| self.driver.extend_detour(&View::new(port, memory)));
        next.map(|next| {
            let regs = port.regs_mut();
            (regs.rip, regs.rsp) = next;
        })
        .is_some()
    }

    /// Brings the vCPU back from the translator's copy, if it is there.
    fn end_detour(
        &mut self,
        arrived: bool,
        port: &mut dyn Port,
        memory: &dyn Physical,
    ) -> Result<(), Error> {
        let Some((own, _)) = self.detour.take() else {
            return Ok(());
        };
        let mut former = self.former.take();
        let context =
            (former.as_mut().unwrap_or(&mut self.driver)).end_detour(&View::new(port, memory));
        context.map_or(Ok(()), |context| detour::end(own, &context, arrived, port))
    }

    /// The vCPU has been carried through `traps` further accesses, since the exit's own.
    pub(super) fn after_burst(
        &mut self,
        traps: u64,
        port: &mut dyn Port,
        memory: &dyn Physical,
    ) -> Result<(), Error> {
        self.stats.traps_in_bursts += traps;
        self.now = Instant::now();
        self.after_access(true, port)?;
        self.follow_up(Stop::Msr, None, port, memory)
    }

    /// Shows the stop to the source, and gives the vCPU its breakpoints and interrupts, and the debug
    /// exception that it is `owed`.
    fn follow_up(
        &mut self,
        why: Stop,
        owed: Option<u64>,
        port: &mut dyn Port,
        memory: &dyn Physical,
    ) -> Result<(), Error> {
        let why = owed.map_or(why, |_| Stop::GuestTrap);
        let view = View::new(port, memory).sharing(&self.debug);
        let pc = view.cpu().pc();
        self.driver.stopped(why, self.now, &view, &mut self.device);
        let mut watch = self.driver.take_watch();
        if let Some(detour) = self.driver.take_detour() {
            let (own, end) = detour::start(&detour, port);
            (self.detour, watch) = (Some((own, Instant::now() + DETOUR_TIME)), Some(end));
        }
        self.debug.watch = watch.unwrap_or(self.debug.watch);
        if self.debug.is_stepping() {
            // KVM steps only from where the vCPU stands when it is told to.
            port.flush_registers()?;
        }
        self.apply_debug(port)?;

        if let Some(share) = owed {
            // Writing the registers later would discard the exception.
            port.flush_registers()?;
            self.debug.inject(port, share)?;
        } else if why == Stop::Breakpoint || watch.is_some() && why != Stop::Msr {
            let stop_here = watch.is_some_and(|watch| watch.stop_here);
            if (stop_here || self.debug.stops_at(pc))
                && (why == Stop::Breakpoint || !port.has_exception())
            {
                set_resume_flag(port, !stop_here);
            }
        }
        while let Some(unmeasured) = self.device.take_unmeasured() {
            self.shared.warnings.once_for(unmeasured as u64, unmeasured);
        }
        if owed.is_some() || self.device.has_pmi() {
            self.served = None;
        }
        self.deliver_pmis(port)
    }

    pub(super) fn apply_debug(&mut self, port: &mut dyn Port) -> Result<(), Error> {
        if self.debug.watch.block_interrupts {
            self.shared.apicv.inhibit(port).action("switch APICv off")?;
        }
        self.debug.apply(port, self.trap.address(), &mut self.stats)
    }

    fn access(&mut self, port: &mut dyn Port, access: PmuAccess) -> Result<Stop, Error> {
        self.stats.exits.msr += 1;
        let was_idle = self.device.running().is_empty();
        let mut outcome = self.device.access(access, self.driver.source()).ok();
        if let Some((index, value)) = self.device.take_forwarded()
            && !(port.apply(Change::Msr(index, value))).action("pass an MSR on to KVM")?
        {
            outcome = None;
        }
        let exit = &mut port.run().__bindgen_anon_1;
        exit.msr.error = outcome.is_none().into();
        exit.msr.data = outcome.unwrap_or(0);
        self.served = outcome.and(Some(access));
        self.after_access(was_idle, port)?;
        Ok(Stop::Msr)
    }

    /// `was_idle` says that no counter ran before it.
    fn after_access(&mut self, was_idle: bool, port: &mut dyn Port) -> Result<(), Error> {
        let was_armed = self.trap.is_armed();
        self.trap.arm();
        // Linux starts a task's counters just after it has set the task's breakpoints.
        if !was_armed || was_idle && !self.device.running().is_empty() {
            self.debug.learn(port, &mut self.stats)?;
            self.looked = self.now;
        }
        Ok(())
    }

    fn look(&mut self, port: &mut dyn Port, memory: &dyn Physical, why: Stop) -> Result<(), Error> {
        if self.alarm_at.is_some_and(|at| at <= Instant::now()) {
            self.alarm_at = None;
        }
        if why == Stop::Pause || self.now - self.looked >= LOOK_SLACK {
            self.debug.learn(port, &mut self.stats)?;
            self.looked = Instant::now();
        }
        if why == Stop::Kick && !port.is_elsewhere() {
            let view = View::new(port, memory);
            let in_use = self.device.in_use() || self.device.has_buffer(&view.linear());
            self.trap.review(self.now, view.cpu(), in_use);
        }
        Ok(())
    }

    fn guest_share(
        &mut self,
        dr6: u64,
        port: &mut dyn Port,
        memory: &dyn Physical,
    ) -> Result<Option<u64>, Error> {
        let share = self.debug.guest_share(dr6, port, &mut self.stats)?;
        if share == Some(DR6_BS) && port.registers().regs.rflags & RFLAGS_TF == 0 {
            // kvm-amd steps the guest itself to find the moment for an NMI, and reports that too.
            let events = port.events().action("read the pending events")?;
            return Ok(share.filter(|_| events.nmi.pending == 0));
        }
        if share == Some(0) {
            skip_int1(port, memory);
        }
        Ok(share)
    }

    /// Completes an RDPMC, if the vCPU stands at the trap because of one.
    fn emulate_rdpmc(
        &mut self,
        port: &mut dyn Port,
        memory: &dyn Physical,
        owed: &mut Option<u64>,
    ) -> bool {
        let view = View::new(port, memory);
        if Some(view.cpu().pc()) != self.trap.address() {
            return false;
        }
        let Some(rdpmc) = Rdpmc::find(view.cpu(), &view.linear()) else {
            return false;
        };
        let access = PmuAccess::Rdpmc(rdpmc.ecx);
        let Ok(value) = self.device.access(access, self.driver.source()) else {
            return false;
        };
        self.served = Some(access);
        self.driver
            .emulated_rdpmc(Ring::of_selector(rdpmc.frame.cs));
        rdpmc.complete(port, value);
        self.trap.arm();
        let rflags = &mut port.regs_mut().rflags;
        if self.debug.is_stepping() {
            // The debugger's trap flag has leaked into the exception's frame.
            *rflags &= !RFLAGS_TF;
        }
        *owed = (*rflags & RFLAGS_TF != 0).then_some(DR6_BS);
        true
    }

    fn deliver_pmis(&mut self, port: &mut dyn Port) -> Result<(), Error> {
        while let Some(pmi) = self.device.take_pmi() {
            let delivered = pmi::deliver(pmi, port).action("deliver a PMI")?;
            self.stats.pmis += u64::from(delivered);
        }
        Ok(())
    }
}

/// kvm-intel reports an INT1 before it has retired, and the guest must see it after.
fn skip_int1(port: &mut dyn Port, memory: &dyn Physical) {
    let (view, mut opcode) = (View::new(port, memory), [0]);
    let read = view
        .linear()
        .read(view.cpu().pc(), &mut opcode, Ring::Kernel);
    if read.is_ok() && opcode == [INT1] {
        let rip = &mut port.regs_mut().rip;
        *rip = rip.wrapping_add(1);
    }
}

fn set_resume_flag(port: &mut dyn Port, set: bool) {
    if (port.registers().regs.rflags & RFLAGS_RF != 0) != set {
        port.regs_mut().rflags ^= RFLAGS_RF;
    }
}
