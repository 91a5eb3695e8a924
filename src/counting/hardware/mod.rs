// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Counts from the host's PMU, through guest-only `perf_event`s on the vCPU's thread.
//!
//! Such an event stands still while the VMM runs. So a count that was read since the last exit
//! still holds at the next entry, and a period that is set from it ends exactly at the guest's
//! overflow.
//!
//! A sample has to fall where its event happened, so only a kick from the counter's own host event
//! may start one. If that kick serves nothing, as under the rate limit, the overflow stays due. A
//! timer ends the wait, and the host event then kicks again a few events later.

mod cores;
mod correction;
mod counter;
mod encode;
mod fault;
mod host;
mod known;
mod machine;
mod policy;
mod pool;
mod probe;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use policy::{EventPolicy, EventPolicyError};
pub(crate) use probe::Unusable;
#[cfg(test)]
pub(crate) use {counter::Thread as CountedThread, known::Loop};
pub(crate) use {host::HostPmu, known::KnownGuest, known::Lap};

use self::counter::{HostCounter, PerfCounter, Thread};
use self::encode::{ENDLESS, HostEvent, base_kind};
use self::fault::Fault;
use self::pool::{Pool, SHORTEST_PERIOD};
use super::kicked::{Emulated, KickSource};
use super::unmeasured::EventWarnings;
use crate::device::{Program, Source, Topdown};
use crate::sample::{CounterId, CounterSet, Ring, Rings};
use crate::spec::event::EventKind;
use crate::spec::identity::Identity;
use crate::stats::Stats;
use crate::sys::{Kick, Timer};

/// A counter that is further than this from its overflow only counts. The adapter's own kicks come
/// long before it gets there.
const LONG_PERIOD: u64 = 1 << 40;
/// A period so short that the host must not be left to repeat it.
const SHORT_PERIOD: u64 = 100_000;
/// The most events until an overflow that is still due kicks again. The first event after a wait
/// would favour those that follow a long gap. It is prime, to stay out of step with loops.
const SECOND_PERIOD: u64 = 1009;
/// The least and the most time from a kick that served nothing to the next.
const LEAST_BACKOFF: Duration = Duration::from_micros(50);
const MOST_BACKOFF: Duration = Duration::from_millis(4);
/// The time between looks at slots that the guest samples, as their host event cannot kick.
const POLL: Duration = Duration::from_millis(1);
/// The time between requests for an event that the host has not given.
const RETRY: Duration = Duration::from_millis(20);

/// One of the guest's counters.
#[derive(Clone, Copy, Default)]
struct Counter {
    event: Option<HostEvent>,
    /// The total at which it overflows, while it runs.
    target: Option<u64>,
    /// The events that the guest expects between two samples.
    spacing: u64,
    /// While it is due, the total at which it kicks again.
    second_kick: Option<u64>,
    /// When to ask the host again, should `event` not be counting.
    retry: Option<Instant>,
    /// What the host's count lacks for the instructions that were emulated.
    credit: i64,
    /// The entries to the guest before it had `event`.
    entries: u64,
    /// Its last total, which no correction may undercut.
    total: u64,
}

impl Counter {
    /// Whether its host event leads a group, and so cannot kick.
    fn is_polled(&self) -> bool {
        self.event.is_some_and(|event| event.metrics != 0)
    }
}

/// Tells how often the processor has entered the guest.
pub(crate) type CountEntries = Box<dyn Fn() -> Option<u64> + Send>;

/// The `hardware` source of one vCPU.
pub(crate) struct Hardware<C = PerfCounter> {
    guest: Identity,
    policy: EventPolicy,
    warnings: EventWarnings,
    pool: Pool<C>,
    counters: [Counter; CounterId::COUNT],
    count_entries: Option<CountEntries>,
    /// Its last answer, and whether the guest has run since.
    entries: (u64, bool),
    timer: Timer,
    timer_at: Option<Instant>,
    /// When the vCPU last stopped or started.
    now: Instant,
    /// No overflow is to be served before this.
    not_before: Instant,
    backoff: Duration,
    /// The periods and the timer have to be worked out again.
    stale: bool,
    /// A kick has come since they last were.
    kicked: bool,
    /// The vCPU last ran under the tracer.
    traced: bool,
}

impl<C: HostCounter> Hardware<C> {
    /// Call it on the thread that `kick` names.
    pub(crate) fn new(
        kick: Kick,
        host: Arc<HostPmu>,
        guest: Identity,
        policy: EventPolicy,
        warnings: EventWarnings,
    ) -> io::Result<Self> {
        let now = Instant::now();
        Ok(Self {
            guest,
            policy,
            pool: Pool::new(host, Thread::current(Some(kick)), warnings.log.clone(), now),
            warnings,
            counters: [Counter::default(); CounterId::COUNT],
            count_entries: None,
            entries: (0, true),
            timer: Timer::new(kick)?,
            timer_at: None,
            now,
            not_before: now,
            backoff: LEAST_BACKOFF,
            stale: false,
            kicked: false,
            traced: false,
        })
    }

    /// A source needs this where [`HostPmu::needs_entries`] says so.
    pub(crate) fn with_entries(self, count_entries: Option<CountEntries>) -> Self {
        Self {
            count_entries,
            ..self
        }
    }

    fn entries(&mut self) -> u64 {
        let (count, expired) = &mut self.entries;
        if let Some(ask) = self.count_entries.as_ref().filter(|_| *expired) {
            (*count, *expired) = (ask().unwrap_or(*count), false);
        }
        *count
    }

    /// What each entry to the guest adds to the host's count for `id`.
    fn excess_per_entry(&self, id: CounterId) -> u64 {
        let event = self.counters[id.index()].event.as_ref();
        event.map_or(0, |event| self.pool.host.corrections.per_entry(event))
    }

    fn report(&mut self, fault: Fault) {
        fault.report(&mut self.pool.reports);
    }

    /// The host event for `program`, as far as the policy and the host allow one.
    fn admit(&mut self, program: &Program) -> Result<Option<HostEvent>, Fault> {
        let (generation, event) = (self.guest.generation(), program.event);
        let (kind, name) = (base_kind(self.guest, event), self.warnings.name_of(event));
        if !self.policy.allows(generation, event.selector, kind) {
            return Err(Fault::Refused(name));
        }
        if program.precise && kind == EventKind::LoadLatencyAux {
            return Ok(None);
        }
        let translated = self.pool.host.machine.translate(self.guest, program);
        let mut host_event = translated.ok_or(Fault::Untranslated(name))?;
        if let Some(why) = self.pool.host.broken.get(&host_event.kind) {
            let stand_in = self.pool.host.machine.pace_by_cycles(program);
            host_event = stand_in.ok_or(Fault::Broken(name, why))?;
        }
        let untraceable = matches!(event.kind, EventKind::Other | EventKind::BranchMisses);
        if program.precise && untraceable && generation.constraint(event.selector).precise != 0 {
            self.warnings.once(
                event,
                "skids although it is sampled precisely, as no host counter names its instruction",
            );
        }
        if program.rings.kernel && !self.pool.host.kernel {
            self.report(Fault::Denied);
            host_event.rings.kernel = false;
        }
        Ok((host_event.rings != Rings::default()).then_some(host_event))
    }

    /// Asks for the host event of `id`, unless it has it or has asked lately.
    fn acquire(&mut self, id: CounterId) {
        let counter = &mut self.counters[id.index()];
        let early = counter.retry.is_some_and(|retry| self.now < retry);
        let Some(event) = counter.event.filter(|_| !early && !self.pool.serves(id)) else {
            return;
        };
        let result = self.pool.attach(id, &event, self.now).and_then(|()| {
            // A second request for a counter that was lost clears the parked events away.
            let served = self.pool.serves(id);
            served
                .then_some(())
                .map_or_else(|| self.pool.attach(id, &event, self.now), Ok)
        });
        counter.retry = (!self.pool.serves(id)).then_some(self.now + RETRY);
        result.unwrap_or_else(|fault| self.report(fault));
    }

    /// The events that `id` lacks for its overflow, while it runs.
    fn left(&mut self, id: CounterId) -> Option<u64> {
        let counter = self.counters[id.index()];
        let target = counter.target?;
        Some(target.saturating_sub(self.total(id)))
    }

    /// Sets the period of `id`'s host event. Returns when the timer has to kick in its place.
    fn set_period(&mut self, id: CounterId, traced: bool) -> io::Result<Option<Instant>> {
        let Some(left) = self.left(id) else {
            return Ok(None);
        };
        let counter = &mut self.counters[id.index()];
        let total = counter.total;
        counter.second_kick.take_if(|at| left != 0 || *at <= total);
        let (period, timer) = match left {
            0 if traced => (None, None),
            LONG_PERIOD.. => (None, None),
            _ if counter.is_polled() => (None, Some(self.not_before.max(self.now + POLL))),
            0 if counter.second_kick.is_none() && self.now < self.not_before => {
                (None, Some(self.not_before))
            }
            0 => {
                let first = total + counter.spacing.clamp(SHORTEST_PERIOD, SECOND_PERIOD);
                (
                    Some(*counter.second_kick.get_or_insert(first) - total),
                    None,
                )
            }
            ..SHORT_PERIOD if self.now < self.not_before => {
                (Some(SHORT_PERIOD), Some(self.not_before))
            }
            _ => (Some(left), None),
        };
        self.pool.set_period(id, period)?;
        Ok(timer)
    }

    /// Has the timer kick at `time` or before.
    fn wake_by(&mut self, time: Option<Instant>) -> io::Result<()> {
        let pending = self.timer_at.filter(|at| *at > self.now);
        if let Some(time) = time.filter(|time| pending.is_none_or(|at| *time < at)) {
            self.timer.set(Some(time - self.now))?;
            self.timer_at = Some(time);
        }
        Ok(())
    }
}

impl<C: HostCounter> Source for Hardware<C> {
    fn configure(&mut self, id: CounterId, program: Option<&Program>) {
        let admitted = program.map_or(Ok(None), |program| self.admit(program));
        let event = admitted.unwrap_or_else(|fault| {
            self.report(fault);
            None
        });
        self.pool.park(id, self.now);
        let counter = &mut self.counters[id.index()];
        *counter = Counter {
            event,
            target: counter.target,
            ..Counter::default()
        };
        if self.excess_per_entry(id) != 0 {
            self.counters[id.index()].entries = self.entries();
        }
        self.stale = true;
        self.acquire(id);
    }

    fn total(&mut self, id: CounterId) -> u64 {
        let excess = match self.excess_per_entry(id) {
            0 => 0,
            each => each * (self.entries()).saturating_sub(self.counters[id.index()].entries),
        };
        let (counted, counter) = (self.pool.totals(id).slots, &mut self.counters[id.index()]);
        let corrected = (counted.saturating_add_signed(counter.credit)).saturating_sub(excess);
        counter.total = counter.total.max(corrected);
        counter.total
    }

    fn overflow_at(&mut self, id: CounterId, total: Option<u64>) {
        (self.counters[id.index()].target, self.stale) = (total, true);
    }

    fn expect_spacing(&mut self, id: CounterId, events: u64) {
        self.counters[id.index()].spacing = events;
    }

    fn kicks_at_events(&self) -> bool {
        true
    }

    fn topdown(&mut self) -> Option<Topdown> {
        let id = CounterId::fixed(3)?;
        Some(self.pool.totals(id))
    }
}

impl<C: HostCounter> KickSource for Hardware<C> {
    fn entering(&mut self, now: Instant, traced: bool) -> io::Result<()> {
        self.now = now;
        // A kick that comes during a trace, or under a debugger, is not passed on to us.
        let expired = self.timer_at.take_if(|at| *at <= now).is_some();
        self.stale |= std::mem::replace(&mut self.traced, traced);
        if !std::mem::take(&mut self.stale)
            && !expired
            && self.pool.shortest_period() >= SHORT_PERIOD
        {
            return Ok(());
        }
        let mut wake = self.pool.next_closing().filter(|at| *at > now);
        for id in CounterId::all() {
            self.acquire(id);
            let timer = self.set_period(id, traced)?;
            let retry = self.counters[id.index()].retry;
            wake = [wake, timer, retry].into_iter().flatten().min();
        }
        // A counter that has stopped usually starts again soon, and then gets a new period anyway.
        let kicked = std::mem::take(&mut self.kicked);
        let running = |id: CounterId| self.counters[id.index()].target.is_some();
        (self.pool).disarm(if kicked { ENDLESS } else { SHORT_PERIOD }, running)?;
        self.wake_by(wake)
    }

    fn exited(&mut self, now: Instant) {
        self.now = now;
        self.entries.1 = true;
        self.pool.expire_readings();
    }

    fn kicked(&mut self, _: Ring) -> bool {
        (self.stale, self.kicked) = (true, true);
        self.pool.close_expired(self.now);
        // The adapter stops calling `entering` once the guest has closed its events.
        if let Err(error) = self.wake_by(self.pool.next_closing()) {
            self.report(Fault::Failed(error));
        }
        let due = !self.at_their_events().is_empty();
        if due {
            self.not_before = self.not_before.max(self.now + LEAST_BACKOFF);
        }
        due
    }

    fn at_their_events(&mut self) -> CounterSet {
        let has_kicked = |&id: &CounterId| {
            self.left(id) == Some(0)
                && (self.pool.has_overflowed(id) || self.counters[id.index()].is_polled())
        };
        CounterId::all().filter(has_kicked).collect()
    }

    fn emulated(&mut self, instruction: Emulated) {
        for id in CounterId::all() {
            let counter = &mut self.counters[id.index()];
            if let Some(event) = counter.event.as_ref().filter(|_| self.pool.serves(id)) {
                counter.credit += self.pool.host.corrections.credit(event, instruction);
            }
        }
    }

    fn defer(&mut self, wait: Duration) {
        // Without a wait, the vCPU was in the wrong place for a sample, and may stay there.
        self.backoff = match wait {
            Duration::ZERO => (2 * self.backoff).min(MOST_BACKOFF),
            _ => LEAST_BACKOFF,
        };
        (self.not_before, self.stale) = (self.now + wait.max(self.backoff), true);
    }

    fn take_stats(&mut self) -> Stats {
        self.pool.read_logs();
        std::mem::take(&mut self.pool.reports.stats)
    }
}

#[cfg(test)]
mod tests;
