// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest's RDMSR, WRMSR and RDPMC.

use super::counters::{Counter, MODULUS};
use super::lbr::Stack;
use super::pmu::{Device, GeneralProtection};
use super::registers::{Control, Register, Width, flag, global_bit, global_bits};
use super::source::Source;
use super::{amd, intel};
use crate::guest::PmuAccess;
use crate::sample::{CounterId, CounterSet};
use crate::spec::identity::Vendor;
use crate::spec::intel::{GLOBAL_COUNTERS_FROZEN, GLOBAL_INUSE_PMI};
use crate::spec::lbr::LBR_DEPTHS;

impl Device {
    /// Returns the value that was read or written.
    pub(crate) fn access(
        &mut self,
        access: PmuAccess,
        source: &mut dyn Source,
    ) -> Result<u64, GeneralProtection> {
        match access {
            PmuAccess::Rdmsr(index) => self.read_msr(index, source),
            PmuAccess::Wrmsr(index, value) => self.write_msr(index, value, source).map(|()| value),
            PmuAccess::Rdpmc(ecx) => self.rdpmc(ecx, source),
        }
    }

    pub(crate) fn read_msr(
        &mut self,
        index: u32,
        source: &mut dyn Source,
    ) -> Result<u64, GeneralProtection> {
        self.register(index)
            .and_then(|register| self.read(register, source))
            .ok_or(GeneralProtection)
    }

    pub(crate) fn write_msr(
        &mut self,
        index: u32,
        value: u64,
        source: &mut dyn Source,
    ) -> Result<(), GeneralProtection> {
        self.register(index)
            .and_then(|register| self.write(register, value, source))
            .ok_or(GeneralProtection)
    }

    /// The caller checks the ring and CR4.PCE.
    pub(crate) fn rdpmc(
        &mut self,
        ecx: u32,
        source: &mut dyn Source,
    ) -> Result<u64, GeneralProtection> {
        let register = match self.profile.vendor() {
            Vendor::Intel => intel::rdpmc_register(&self.profile, ecx),
            Vendor::Amd => amd::rdpmc_register(&self.profile, ecx),
        };
        register
            .and_then(|register| self.read(register, source))
            .ok_or(GeneralProtection)
    }

    pub(super) fn register(&self, index: u32) -> Option<Register> {
        match self.profile.vendor() {
            Vendor::Intel => intel::register(&self.profile, index),
            Vendor::Amd => amd::register(&self.profile, index),
        }
    }

    /// `None` is a fault.
    fn read(&mut self, register: Register, source: &mut dyn Source) -> Option<u64> {
        Some(match register {
            Register::Counter(id, _) => self.counters[id].read(source),
            Register::Control(Control::IbsOp, _) => self.read_ibs_op(source),
            Register::Control(Control::IbsData(place), _) => self.read_ibs_data(place),
            Register::Control(control, _) => *self.controls.slot(control),
            Register::Constant(value) => value,
            Register::Status => self.status(source),
            Register::StatusClear(_) | Register::StatusSet(_) | Register::Idle(_) => 0,
            Register::Metrics(used) => self.metrics.read(source) & used,
            Register::InUse => self.in_use_bits(),
            Register::LbrDepth => self.branches.depth() as u64,
            Register::Branch(age, part) => self.branches.aged(age as usize)?[part as usize],
            Register::LbrTop => self.branches.top() as u64,
            Register::RingEntry(place, part) => {
                self.branches.ring().get(place as usize)?[part as usize]
            }
        })
    }

    /// `None` is a fault, which changes nothing.
    fn write(&mut self, register: Register, value: u64, source: &mut dyn Source) -> Option<()> {
        match register {
            Register::Counter(id, width) => {
                let value = match width {
                    Width::SignExtended => i64::from(value as i32).cast_unsigned(),
                    Width::Checked if value >= MODULUS => return None,
                    _ => value,
                };
                self.counters[id].write(value, source);
                if Some(id) == self.slots_counter() {
                    let shares = self.metrics.read(source);
                    self.metrics.write(shares, value, source);
                }
            }
            Register::Metrics(writable) if value & !writable == 0 => {
                let id = self.slots_counter()?;
                let slots = self.counters[id].read(source);
                self.metrics.write(value, slots, source);
            }
            Register::Idle(what) => self.unmeasured.insert_if(value != 0, what),
            Register::Control(Control::IbsOp, writable) if value & !writable == 0 => {
                self.write_ibs_op(value, source)
            }
            Register::Control(control, writable) if control.accepts(value, writable) => {
                if std::mem::replace(self.controls.slot(control), value) != value {
                    self.refresh_after(control, source);
                }
                // Linux writes this when it opens its first event, so all earlier profiles are over.
                if control == Control::DsArea {
                    (self.counters.iter_mut()).for_each(|counter| counter.end_profile(source));
                }
            }
            Register::StatusClear(writable) if value & !writable == 0 => {
                let seen = value & !global_bits(self.deferred(source));
                self.change_status(self.flags & !value, seen, source, Counter::acknowledge);
            }
            Register::StatusSet(writable) if value & !writable == 0 => {
                let flags = self.flags | value & self.status_flags();
                self.change_status(flags, value, source, |counter, _| counter.set_overflowed());
            }
            Register::LbrDepth if LBR_DEPTHS.contains(&value) => {
                self.branches = Stack::new(value as usize);
                self.restart_branch_counts();
            }
            Register::Branch(age, part) => self.branches.aged(age as usize)?[part as usize] = value,
            Register::LbrTop if value < self.branches.depth() as u64 => {
                self.branches.set_top(value as usize)
            }
            Register::RingEntry(place, part) => {
                self.branches.ring().get_mut(place as usize)?[part as usize] = value
            }
            _ => return None,
        }
        Some(())
    }

    pub(super) fn status_flags(&self) -> u64 {
        match self.profile.vendor() {
            Vendor::Intel => intel::status_flags(&self.profile),
            Vendor::Amd => amd::status_flags(&self.profile),
        }
    }

    fn status(&mut self, source: &mut dyn Source) -> u64 {
        self.sync(source);
        let overflowed = self.counters.matching(|c| c.progress().overflowed);
        let withheld = match self.profile.vendor() {
            Vendor::Intel => CounterSet::default(),
            Vendor::Amd => self.withheld_status(),
        };
        self.flags
            | global_bits(overflowed) & !global_bits(withheld) & !global_bits(self.deferred(source))
    }

    /// The counters whose overflow waits for one of their own events. Until then the guest neither
    /// sees nor clears their status bits, or its handler would sample them at another's interrupt.
    fn deferred(&self, source: &dyn Source) -> CounterSet {
        let waits = |c: &Counter| c.progress().due.is_some() && c.progress().unannounced;
        (self.counters).matching(|c| waits(c) && source.kicks_at_events())
    }

    /// The status bits that an AMD guest does not see yet, because their interrupt is held back.
    ///
    /// Linux expects an interrupt to follow its bit at once. Whenever it pauses the counters it
    /// polls a set bit 50 times, and it warns of a disabled counter's. But its handler clears every
    /// bit, so a handler that has work to do must see all enabled counters.
    fn withheld_status(&self) -> CounterSet {
        let announced = |c: &Counter| c.progress().overflowed && !c.progress().unannounced;
        let handling = self.flags != 0 || !self.counters.matching(announced).is_empty();
        self.counters
            .matching(|c| c.progress().unannounced && !(handling && c.setting().enabled))
    }

    /// Replaces the status flags, and makes `change` to the counters among `bits`.
    fn change_status(
        &mut self,
        flags: u64,
        bits: u64,
        source: &mut dyn Source,
        change: fn(&mut Counter, &mut dyn Source),
    ) {
        for id in CounterId::all().filter(|&id| bits & global_bit(id) != 0) {
            change(&mut self.counters[id], source);
        }
        self.set_flags(flags, source);
    }

    pub(super) fn set_flags(&mut self, flags: u64, source: &mut dyn Source) {
        let changed = std::mem::replace(&mut self.flags, flags) ^ flags;
        if changed & GLOBAL_COUNTERS_FROZEN != 0 {
            self.refresh(source);
        }
    }

    /// IA32_PERF_GLOBAL_INUSE.
    fn in_use_bits(&self) -> u64 {
        let used = CounterId::all().filter(|&id| match id.general_number() {
            Some(number) => self.controls.select[usize::from(number)] & 0xff != 0,
            None => self.counters[id].setting().enabled,
        });
        let interrupting = self.counters.matching(|c| c.setting().interrupts);
        let pmi = !interrupting.is_empty() || self.controls.pebs_enable != 0;
        global_bits(used.collect()) | flag(pmi, GLOBAL_INUSE_PMI)
    }
}
