// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The counter state machine, which knows no vendor.
//!
//! A source's totals run free, so a running counter is a value and the total at which it held.
//! Wrapping and delivery are separate steps, because sources skid and the host spaces samples out:
//! a counter that wrapped is *due* until its overflow is served, and counts on meanwhile.

use super::backlog::{Backlog, MOST_RECORDS};
use super::source::{Program, Source};
use super::unmeasured::Unmeasured;
use crate::sample::{CounterId, CounterSet, Rings};
use crate::spec::event::Event;
use crate::spec::generation::COUNTER_WIDTH;

/// The number of values that a counter has.
pub(super) const MODULUS: u64 = 1 << COUNTER_WIDTH;

/// What a vendor's registers ask of one counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Setting {
    /// What the selector names, enabled or not. `None` if that counts nothing.
    pub(super) event: Option<Event>,
    pub(super) rings: Rings,
    /// Its own enable.
    pub(super) enabled: bool,
    /// The global enable.
    pub(super) released: bool,
    pub(super) interrupts: bool,
    pub(super) precise: bool,
    /// Its PEBS records have the optional groups.
    pub(super) adaptive: bool,
    /// Branch records count its events.
    pub(super) logged: bool,
    /// Why `event` is `None` although the selector names one.
    pub(super) refusal: Option<Unmeasured>,
}

impl Setting {
    pub(super) fn program(&self) -> Option<Program> {
        let counts = self.enabled && self.rings != Rings::default();
        self.event.filter(|_| counts).map(|event| Program {
            event,
            rings: self.rings,
            precise: self.precise,
        })
    }
}

/// An overflow that is yet to be served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Due {
    /// The events since the wrap.
    pub(super) overrun: u64,
    pub(super) precise: bool,
}

/// How far a counter has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Progress {
    pub(super) value: u64,
    /// The events until the next overflow. Only a retry makes that differ from the next wrap.
    pub(super) remaining: u64,
    /// The events from the value last written to the wrap.
    pub(super) period: u64,
    /// The events since the last branch record.
    pub(super) since_branch: u64,
    pub(super) due: Option<Due>,
    /// Its bit in the global status.
    pub(super) overflowed: bool,
    /// That bit asked for an interrupt, and none has been raised.
    pub(super) unannounced: bool,
}

impl Default for Progress {
    fn default() -> Self {
        Self {
            value: 0,
            remaining: MODULUS,
            period: MODULUS,
            since_branch: 0,
            due: None,
            overflowed: false,
            unannounced: false,
        }
    }
}

impl Progress {
    pub(super) fn is_valid(&self) -> bool {
        let distance = 1..=MODULUS;
        self.value < MODULUS
            && distance.contains(&self.remaining)
            && distance.contains(&self.period)
    }
}

/// One counter, of any kind.
#[derive(Debug)]
pub(super) struct Counter {
    id: CounterId,
    setting: Setting,
    progress: Progress,
    /// While it runs, the source's total that `progress` accounts for.
    anchor: Option<u64>,
    backlog: Backlog,
    /// Periods for which the guest will get no sample.
    dropped: u64,
}

impl Counter {
    pub(super) fn new(id: CounterId) -> Self {
        Self {
            id,
            setting: Setting::default(),
            progress: Progress::default(),
            anchor: None,
            backlog: Backlog::new(MODULUS),
            dropped: 0,
        }
    }

    pub(super) fn setting(&self) -> &Setting {
        &self.setting
    }

    /// As of the last [`sync`](Self::sync).
    pub(super) fn progress(&self) -> &Progress {
        &self.progress
    }

    pub(super) fn is_running(&self) -> bool {
        self.anchor.is_some()
    }

    pub(super) fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    /// Whether it has wrapped, and its stride is over.
    pub(super) fn is_due(&self) -> bool {
        self.progress.due.is_some() && self.backlog.wait() == 0
    }

    pub(super) fn set_stride(&mut self, stride: Option<f64>, source: &mut dyn Source) {
        self.backlog.stride = stride;
        self.arm(source);
    }

    /// Drops the periods that a stride has held back, so that no later profile gets records for them.
    pub(super) fn end_profile(&mut self, source: &mut dyn Source) {
        if self.backlog.skips_periods() {
            self.sync(source);
            let overrun = self.progress.due.map_or(0, |due| due.overrun);
            let lost = self.backlog.end_stride(overrun);
            self.drop_samples(lost);
            self.arm(source);
        }
    }

    pub(super) fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }

    /// Accounts for the events since the last call, if the counter runs.
    pub(super) fn sync(&mut self, source: &mut dyn Source) {
        let Some(anchor) = self.anchor else { return };
        let total = source.total(self.id).max(anchor);
        self.anchor = Some(total);
        if self.count(total - anchor) {
            self.arm(source);
        }
    }

    /// Adds `events`, and returns whether they overflow the counter.
    fn count(&mut self, events: u64) -> bool {
        let (setting, progress) = (&self.setting, &mut self.progress);
        progress.value = progress.value.wrapping_add(events) % MODULUS;
        progress.since_branch = progress.since_branch.saturating_add(events);
        if let Some(due) = &mut progress.due {
            due.overrun = due.overrun.saturating_add(events);
        }
        let overrun = events.checked_sub(progress.remaining);
        self.backlog.count(events, overrun);
        let Some(overrun) = overrun else {
            progress.remaining -= events;
            return false;
        };
        progress.remaining = MODULUS - progress.value;
        if !setting.precise {
            progress.overflowed = true;
            progress.unannounced = setting.interrupts;
        }
        if setting.precise || setting.interrupts {
            let precise = setting.precise;
            progress.due.get_or_insert(Due { overrun, precise });
        }
        true
    }

    /// Tells the source where the counter overflows, if it runs.
    fn arm(&self, source: &mut dyn Source) {
        let Some(anchor) = self.anchor else { return };
        let wrap = match self.progress.due {
            Some(due) => anchor.saturating_sub(due.overrun),
            None => anchor.saturating_add(self.progress.remaining),
        };
        let total = match self.backlog.wait() {
            0 => wrap,
            wait => wrap.max(anchor.saturating_add(wait)),
        };
        source.overflow_at(self.id, Some(total));
        source.expect_spacing(self.id, self.backlog.spacing());
    }

    fn drop_samples(&mut self, samples: u64) {
        self.dropped = self.dropped.saturating_add(samples);
    }

    fn cancel(&mut self) {
        if let Some(due) = self.progress.due.take() {
            let lost = self.backlog.cancel(due.overrun);
            self.drop_samples(lost);
        }
    }

    /// Notes how many of its records the guest's buffer holds.
    pub(super) fn set_capacity(&mut self, records: u64) {
        self.backlog.capacity = records.min(MOST_RECORDS);
    }

    /// The records that make a sample stand for all periods since the last. `reset` is the value
    /// from which PEBS restarts the counter, or zero.
    pub(super) fn records_owed(&self, reset: u64) -> u64 {
        let overrun = self.progress.due.map_or(0, |due| due.overrun);
        let periods = match reset % MODULUS {
            0 => { self.backlog }.settle(overrun),
            // Linux adds a period to its count for each record, so none may be one that it has
            // read from the counter already.
            reset => (overrun / (MODULUS - reset)).saturating_add(1),
        };
        periods.min(self.backlog.most_records())
    }

    /// Ends an overflow for which the guest gets `samples`. Returns the events since the wrap.
    fn settle(&mut self, samples: u64) -> u64 {
        let Some(due) = self.progress.due.take() else {
            return 0;
        };
        let periods = self.backlog.settle(due.overrun);
        self.drop_samples(periods.saturating_sub(samples));
        due.overrun
    }

    /// Follows a change of the registers, and calls the source only if it has to know.
    pub(super) fn apply(&mut self, setting: Setting, source: &mut dyn Source) {
        if setting == self.setting {
            return;
        }
        self.sync(source);
        let former = std::mem::replace(&mut self.setting, setting);
        let program = setting.program();
        let reprogrammed = program != former.program();
        let runs = program.is_some() && setting.released;
        if self.is_running() && (reprogrammed || !runs) {
            self.anchor = None;
            source.overflow_at(self.id, None);
        }
        if reprogrammed {
            source.configure(self.id, program.as_ref());
        }
        let unwanted = self.progress.due.is_some_and(|due| {
            due.precise != setting.precise || !(setting.precise || setting.interrupts)
        });
        if setting.event != former.event || runs && unwanted {
            self.cancel();
        }
        if runs {
            self.anchor.get_or_insert_with(|| source.total(self.id));
            self.arm(source);
        }
    }

    pub(super) fn read(&mut self, source: &mut dyn Source) -> u64 {
        self.sync(source);
        self.progress.value
    }

    pub(super) fn write(&mut self, value: u64, source: &mut dyn Source) {
        self.sync(source);
        self.cancel();
        self.backlog.write(MODULUS - value % MODULUS);
        self.preset(value, source);
    }

    /// The same for a value that tells nothing of the guest's period.
    pub(super) fn preset(&mut self, value: u64, source: &mut dyn Source) {
        self.sync(source);
        self.cancel();
        self.progress.period = MODULUS - value % MODULUS;
        self.load(value % MODULUS, source);
    }

    fn load(&mut self, value: u64, source: &mut dyn Source) {
        self.progress.value = value;
        self.progress.remaining = MODULUS - value;
        self.arm(source);
    }

    pub(super) fn set_overflowed(&mut self) {
        self.progress.overflowed = true;
    }

    /// Clears the status bit. The guest has dealt with the overflow, so it needs no interrupt.
    pub(super) fn acknowledge(&mut self, source: &mut dyn Source) {
        self.progress.overflowed = false;
        self.progress.unannounced = false;
        if self.progress.due.is_some_and(|due| !due.precise) {
            self.settle(1);
            self.arm(source);
        }
    }

    /// Ends an overflow for which an interrupt is raised.
    pub(super) fn announce(&mut self, source: &mut dyn Source) {
        self.progress.unannounced = false;
        self.settle(1);
        self.arm(source);
    }

    /// Ends an overflow for which the guest gets `records`, as if the counter had restarted from
    /// `reset` at every wrap.
    pub(super) fn reload(&mut self, reset: u64, records: u64, source: &mut dyn Source) {
        if reset.is_multiple_of(MODULUS) {
            self.settle(records);
            // It has done so already, and a retry's overrun would take it back.
            return self.load(self.progress.value, source);
        }
        let period = MODULUS - reset % MODULUS;
        self.backlog.restart(period, self.id == CounterId::IBS_OP);
        let overrun = self.settle(records);
        self.backlog.align(overrun % period);
        self.load(reset % MODULUS + overrun % period, source);
    }

    /// Ends an overflow that the guest will not hear of, and overflows again a period later.
    ///
    /// The value runs on: a guest reads a step back as almost 2^48 events.
    pub(super) fn retry(&mut self, source: &mut dyn Source) {
        self.settle(0);
        self.progress.remaining = self.progress.period;
        self.arm(source);
    }

    /// The events since the last call.
    pub(super) fn take_since_branch(&mut self) -> u64 {
        std::mem::take(&mut self.progress.since_branch)
    }

    pub(super) fn restore(&mut self, progress: Progress, source: &mut dyn Source) {
        (self.progress, self.backlog) = (progress, Backlog::new(progress.period));
        self.arm(source);
    }
}

/// All counters of a vCPU. Those that its profile lacks stay idle.
#[derive(Debug)]
pub(super) struct Counters([Counter; CounterId::COUNT]);

impl Counters {
    pub(super) fn new() -> Self {
        let mut ids = CounterId::all();
        Self(std::array::from_fn(|_| {
            Counter::new(ids.next().unwrap_or(CounterId::IBS_OP))
        }))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Counter> {
        self.0.iter_mut()
    }

    pub(super) fn matching(&self, test: impl Fn(&Counter) -> bool) -> CounterSet {
        self.0.iter().filter(|c| test(c)).map(|c| c.id).collect()
    }
}

impl std::ops::Index<CounterId> for Counters {
    type Output = Counter;

    fn index(&self, id: CounterId) -> &Counter {
        &self.0[id.index()]
    }
}

impl std::ops::IndexMut<CounterId> for Counters {
    fn index_mut(&mut self, id: CounterId) -> &mut Counter {
        &mut self.0[id.index()]
    }
}
