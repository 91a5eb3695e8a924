// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! IBS op sampling: one more precise counter, whose record is a set of registers.

use super::counters::MODULUS;
use super::ibs::encode;
use super::pmu::Device;
use super::source::Source;
use super::unmeasured::Unmeasured;
use crate::sample::{CounterId, Level, Sample};
use crate::spec::ibs::*;

/// A period of zero is undefined, and is taken for the shortest.
fn period(ctl: IbsOpCtl) -> u64 {
    ctl.period().max(16)
}

impl Device {
    pub(super) fn read_ibs_op(&mut self, source: &mut dyn Source) -> u64 {
        let counter = &mut self.counters[CounterId::IBS_OP];
        counter.sync(source);
        let progress = counter.progress();
        let ctl = IbsOpCtl::from_bits(self.controls.ibs_op);
        let period = period(ctl);
        // An overflow that is held back counts on, or Linux would take the event for a slow one.
        let current = match progress.due {
            Some(due) => period.saturating_add(due.overrun),
            None => period.saturating_sub(progress.remaining),
        };
        ctl.with_current(current.min(IbsOpCtl::MAX_CURRENT)).into()
    }

    pub(super) fn write_ibs_op(&mut self, ctl: u64, source: &mut dyn Source) {
        let ctl = IbsOpCtl::from_bits(ctl);
        let remaining = period(ctl).saturating_sub(ctl.current());
        let (counter, value) = (
            &mut self.counters[CounterId::IBS_OP],
            MODULUS - remaining.max(1),
        );
        match ctl.en() {
            false => counter.preset(value, source),
            true => counter.write(value, source),
        }
        self.controls.ibs_op = ctl.with_current(0).into();
        self.refresh(source);
    }

    /// Linux reads the register with the cache level only for an event that wants memory fields.
    pub(super) fn read_ibs_data(&mut self, place: usize) -> u64 {
        let shown = self.ibs_unmeasured && DATA_REGISTERS[place] == IBS_OP_DATA3;
        self.unmeasured.insert_if(shown, Unmeasured::IbsLevels);
        self.controls.ibs_data[place]
    }

    pub(super) fn serve_ibs(
        &mut self,
        format: IbsFormat,
        sample: Option<&Sample>,
        source: &mut dyn Source,
    ) {
        let ctl = IbsOpCtl::from_bits(self.controls.ibs_op);
        let filters = ctl.l3_miss_only();
        let access = sample.and_then(|sample| sample.memory);
        self.ibs_unmeasured = access.is_some_and(|access| access.level.is_none());
        self.unmeasured
            .insert_if(filters && self.ibs_unmeasured, Unmeasured::L3Misses);
        let sample = sample.filter(|sample| !filters || missed_l3(sample));
        if let Some(sample) = sample {
            self.controls.ibs_data = encode(format, sample);
            self.controls.ibs_op = ctl.with_valid(true).into();
            self.ibs_pending = true;
            self.refresh(source);
        }
        let samples = sample.is_some().into();
        self.counters[CounterId::IBS_OP].reload(MODULUS - period(ctl), samples, source);
        self.tally.samples += samples;
    }
}

/// Whether a miss was measured. Passing other samples would present them as misses.
fn missed_l3(sample: &Sample) -> bool {
    let Some(access) = sample.memory else {
        return false;
    };
    match access.level {
        Some(Level::L3 | Level::PeerCache) => access.remote,
        Some(Level::Dram | Level::PersistentMemory | Level::Cxl | Level::Io) => true,
        _ => false,
    }
}
