// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The host events of one vCPU, which outlast the guest's use of them.
//!
//! A guest stops and starts its counters at each context switch. So an event that it lets go of is
//! only *parked*: it runs on until its counter is needed, and stays open for a while longer.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::counter::{HostCounter, Thread};
use super::encode::{ENDLESS, HostEvent};
use super::fault::{Fault, Reports};
use super::host::HostPmu;
use crate::device::Topdown;
use crate::sample::CounterId;
use crate::spec::constraints::assign;
use crate::stats::Stats;
use crate::warnings::Warnings;

/// The most descriptors that a vCPU's host events take.
pub(super) const MOST_DESCRIPTORS: usize = 48;
/// A vCPU opens one event in this time on average, and at most [`OPEN_BURST`] at once.
pub(super) const OPEN_INTERVAL: Duration = Duration::from_millis(2);
pub(super) const OPEN_BURST: u32 = 64;
/// How long an event stays parked.
pub(super) const PARKING_TIME: Duration = Duration::from_secs(1);
/// Linux raises a shorter period to this.
pub(super) const SHORTEST_PERIOD: u64 = 2;
/// On some processors it refuses any period below this.
pub(super) const SAFE_PERIOD: u64 = 32;

/// The next kick of a host event.
#[derive(Clone, Copy)]
struct Alarm {
    count: u64,
    period: u64,
}

struct Entry<C> {
    event: HostEvent,
    counter: C,
    /// `None` while it is parked.
    user: Option<CounterId>,
    parked: Instant,
    enabled: bool,
    lost: bool,
    reading: Topdown,
    /// The guest has not run since `reading`, so that still holds.
    fresh: bool,
    /// The first reading for its present user.
    base: Option<Topdown>,
    alarm: Option<Alarm>,
}

impl<C: HostCounter> Entry<C> {
    fn refresh(&mut self, reports: &mut Reports) {
        if !std::mem::replace(&mut self.fresh, true) && !self.lost {
            match self.counter.read() {
                Some(reading) => self.reading = reading,
                None => {
                    self.lost = true;
                    Fault::Lost.report(reports);
                }
            }
        }
        if !self.lost {
            self.base.get_or_insert(self.reading);
        }
    }

    fn set_enabled(&mut self, enabled: bool) -> io::Result<()> {
        if self.enabled != enabled || self.lost {
            self.counter.set_enabled(enabled)?;
            (self.enabled, self.lost, self.fresh) = (enabled, false, false);
        }
        Ok(())
    }

    fn disarm(&mut self) -> io::Result<()> {
        (self.alarm.take()).map_or(Ok(()), |_| self.counter.set_period(ENDLESS))
    }
}

pub(super) struct Pool<C> {
    pub(super) host: Arc<HostPmu>,
    pub(super) reports: Reports,
    thread: Thread,
    entries: Vec<Entry<C>>,
    /// When the events opened so far will have been paid for.
    paid: Instant,
}

impl<C: HostCounter> Pool<C> {
    pub(super) fn new(
        host: Arc<HostPmu>,
        thread: Thread,
        warnings: Warnings,
        now: Instant,
    ) -> Self {
        Self {
            host,
            reports: Reports {
                stats: Stats::default(),
                warnings,
            },
            thread,
            entries: Vec::new(),
            paid: now,
        }
    }

    fn place_of(&self, user: CounterId) -> Option<usize> {
        self.entries.iter().position(|e| e.user == Some(user))
    }

    /// Whether `user` has an event that counts, as far as is known.
    pub(super) fn serves(&self, user: CounterId) -> bool {
        (self.place_of(user)).is_some_and(|place| !self.entries[place].lost)
    }

    /// Makes `event` count for `user`, which has either that event or none.
    pub(super) fn attach(
        &mut self,
        user: CounterId,
        event: &HostEvent,
        now: Instant,
    ) -> Result<(), Fault> {
        let parked = |entry: &Entry<C>| entry.user.is_none() && entry.event == *event;
        let known = (self.place_of(user)).or_else(|| self.entries.iter().position(parked));
        if !known.is_some_and(|place| self.entries[place].enabled) {
            self.make_room(event)?;
        }
        let place = known.map_or_else(|| self.open(event, now), Ok)?;
        let was_lost = self.entries[place].lost;
        if was_lost {
            // The kernel may know of constraints that we do not.
            let mut parked = self.entries.iter_mut().filter(|e| e.user.is_none());
            parked.try_for_each(|entry| entry.set_enabled(false))?;
            let used = self.entries.iter_mut().filter(|e| e.user.is_some());
            used.for_each(|entry| entry.refresh(&mut self.reports));
        }
        let entry = &mut self.entries[place];
        entry.set_enabled(true)?;
        entry.user = Some(user);
        entry.refresh(&mut self.reports);
        if was_lost && entry.lost {
            // When a pinned event finds no counter, Linux also stops all that were opened after it.
            let mut others = self.entries.iter_mut().filter(|e| e.enabled && !e.lost);
            others.try_for_each(|entry| entry.counter.set_enabled(true))?;
        }
        Ok(())
    }

    pub(super) fn park(&mut self, user: CounterId, now: Instant) {
        if let Some(place) = self.place_of(user) {
            let entry = &mut self.entries[place];
            (entry.user, entry.base, entry.parked) = (None, None, now);
        }
    }

    fn fits(&self, event: &HostEvent, beside: impl Fn(&Entry<C>) -> bool) -> bool {
        let generation = self.host.machine.generation();
        let others = self.entries.iter().filter(|e| beside(e)).map(|e| &e.event);
        let needs = others
            .chain([event])
            .map(|e| generation.constraint(e.selector));
        assign(&needs.collect::<Vec<_>>(), self.host.available()).is_some()
    }

    /// The place of the event that has been parked longest, among the `eligible`.
    fn oldest(&self, eligible: impl Fn(&Entry<C>) -> bool) -> Option<usize> {
        let entries = self.entries.iter().enumerate();
        let parked = entries.filter(|(_, entry)| entry.user.is_none() && eligible(entry));
        Some(parked.min_by_key(|(_, entry)| entry.parked)?.0)
    }

    /// Takes parked events off the host's counters until `event` fits there.
    fn make_room(&mut self, event: &HostEvent) -> Result<(), Fault> {
        if !self.fits(event, |entry| entry.user.is_some()) {
            return Err(Fault::Crowded);
        }
        while !self.fits(event, |entry| entry.enabled) {
            let place = self.oldest(|entry| entry.enabled).ok_or(Fault::Crowded)?;
            self.entries[place].set_enabled(false)?;
        }
        Ok(())
    }

    fn open(&mut self, event: &HostEvent, now: Instant) -> Result<usize, Fault> {
        let paid = self.paid.max(now) + OPEN_INTERVAL;
        if paid - now > OPEN_BURST * OPEN_INTERVAL {
            return Err(Fault::Rationed);
        }
        self.paid = paid;
        let pmus = self.host.machine.pmus.len();
        let size = |event: &HostEvent| (1 + usize::from(event.metrics)) * pmus;
        let room = MOST_DESCRIPTORS - size(event);
        while self.entries.iter().map(|e| size(&e.event)).sum::<usize>() > room {
            let place = self.oldest(|_| true).ok_or(Fault::Crowded)?;
            self.entries.swap_remove(place);
        }
        self.entries.push(Entry {
            counter: C::open(&self.host.machine, event, self.thread)?,
            event: *event,
            user: None,
            parked: now,
            enabled: false,
            lost: false,
            reading: Topdown::default(),
            fresh: false,
            base: None,
            alarm: None,
        });
        self.reports.stats.host_events += 1;
        Ok(self.entries.len() - 1)
    }

    /// The guest has run, so the counts may have moved.
    pub(super) fn expire_readings(&mut self) {
        self.entries.iter_mut().for_each(|e| e.fresh = false);
    }

    /// What has been counted for `user`.
    pub(super) fn totals(&mut self, user: CounterId) -> Topdown {
        let Some(place) = self.place_of(user) else {
            return Topdown::default();
        };
        let entry = &mut self.entries[place];
        entry.refresh(&mut self.reports);
        let (now, base) = (entry.reading, entry.base.unwrap_or(entry.reading));
        Topdown {
            slots: now.slots.saturating_sub(base.slots),
            metrics: std::array::from_fn(|i| now.metrics[i].saturating_sub(base.metrics[i])),
        }
    }

    /// Has `user`'s event kick once it has counted `period` more than its last totals, or never.
    pub(super) fn set_period(&mut self, user: CounterId, period: Option<u64>) -> io::Result<()> {
        let Some(place) = self.place_of(user) else {
            return Ok(());
        };
        let entry = &mut self.entries[place];
        let Some(period) = period else {
            return entry.disarm();
        };
        let count = entry.reading.slots.wrapping_add(period);
        if entry.alarm.is_none_or(|alarm| alarm.count != count) {
            let mut set = |least: u64| entry.counter.set_period(period.max(least));
            set(SHORTEST_PERIOD).or_else(|_| set(SAFE_PERIOD))?;
            entry.alarm = Some(Alarm { count, period });
        }
        Ok(())
    }

    /// Whether `user`'s event has reached the end of its period, as of its last totals.
    pub(super) fn has_overflowed(&self, user: CounterId) -> bool {
        let entry = self.place_of(user).map(|place| &self.entries[place]);
        entry.is_some_and(|entry| entry.alarm.is_some() && entry.counter.has_overflowed())
    }

    /// The shortest period with which any event kicks.
    pub(super) fn shortest_period(&self) -> u64 {
        let alarms = self.entries.iter().filter_map(|entry| entry.alarm);
        alarms.map(|alarm| alarm.period).min().unwrap_or(ENDLESS)
    }

    /// Stops the kicks of events whose period is less than `below`, unless their user is `running`.
    pub(super) fn disarm(
        &mut self,
        below: u64,
        running: impl Fn(CounterId) -> bool,
    ) -> io::Result<()> {
        let idle = self.entries.iter_mut().filter(|entry| {
            entry.alarm.is_some_and(|alarm| alarm.period < below)
                && !entry.user.is_some_and(&running)
        });
        { idle }.try_for_each(Entry::disarm)
    }

    /// Reports any throttling since the last call.
    pub(super) fn read_logs(&mut self) {
        for entry in &mut self.entries {
            for _ in 0..entry.counter.take_log().unwrap_or_default().throttles {
                Fault::Throttled.report(&mut self.reports);
            }
        }
    }

    /// Closes the events that have been parked too long.
    pub(super) fn close_expired(&mut self, now: Instant) {
        self.read_logs();
        (self.entries).retain(|entry| entry.user.is_some() || now < entry.parked + PARKING_TIME);
    }

    /// When [`close_expired`](Self::close_expired) will next have an event to close.
    pub(super) fn next_closing(&self) -> Option<Instant> {
        Some(self.entries[self.oldest(|_| true)?].parked + PARKING_TIME)
    }
}
