// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Cycles from the guest's CPU time, for hosts without counters.
//!
//! Time goes to the ring in which the last kick found the vCPU. Kicks come at moments that only the
//! amount of guest time decides, so each ring's share is an unbiased estimate.

mod pacer;
mod stopwatch;
mod ticks;

use std::io;
use std::time::{Duration, Instant};

pub(crate) use pacer::Pacer;
use stopwatch::Stopwatch;
use ticks::Ticks;

use super::kicked::KickSource;
use super::unmeasured::EventWarnings;
use crate::device::{Backing, Feature, Program, Source};
use crate::sample::{CounterId, Ring, Rings};
use crate::spec::event::EventKind;
use crate::sys::Kick;

/// The shortest time between kicks, in nanoseconds like all guest time here.
const SHORTEST_WAIT: u64 = 100_000;
/// The guest also runs this many times as long as a kick took, up to `LONGEST_WAIT`. A kick that
/// finds the wrong ring takes no sample, so the rate limit on samples does not cover it.
const KICK_SPACING: u32 = 4;
const LONGEST_WAIT: Duration = Duration::from_millis(8);
/// The time between looks at the ring for a counter that is not sampling. It is prime, to stay out
/// of step with the guest's timer.
const RING_TICK: u64 = 999_983;
/// A counter with a longer period than this is taken to be counting only.
const LONGEST_PERIOD: u64 = 50_000_000;
/// The slowest that a timer polls an idle vCPU.
const IDLE_WAIT: u64 = 4_000_000;

/// What the clock backs.
pub(crate) fn backing() -> Backing {
    let features = [
        Feature::Cycles,
        Feature::RefCycles,
        Feature::Precise,
        Feature::Lbr,
    ];
    Backing {
        features: features.into_iter().collect(),
        general_counters: CounterId::MAX_GENERAL,
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Counter {
    /// Empty if the clock does not back the event.
    rings: Rings,
    running: bool,
    /// The total at which it overflows.
    target: u64,
    /// The guest time between two of its samples.
    spacing: u64,
    /// A kick has come since it overflowed.
    offered: bool,
}

/// The `clock` source of one vCPU.
pub(crate) struct Clock {
    pacer: Pacer,
    warnings: EventWarnings,
    stopwatch: Stopwatch,
    tsc_khz: u64,
    counters: [Counter; CounterId::COUNT],
    /// The guest's time in ring 0, and in ring 3.
    time: [u64; 2],
    ring: Ring,
    /// Time that was given to `ring` before the guest had spent it.
    advance: u64,
    last_kick: u64,
    not_before: u64,
    /// When the vCPU was entered with no counter running, so that guest time stands still.
    unclocked: Option<Instant>,
    /// When the vCPU last stopped, and whether for a fair kick.
    stopped: (Instant, bool),
    /// The guest time of the next fair kick, and whether that has to be worked out again.
    deadline: Option<u64>,
    stale: bool,
    /// When the pacer is expected to fire.
    armed: Option<Instant>,
    ticks: Ticks,
    /// The least to wait, which grows while kicks find that the guest has hardly run.
    patience: u64,
}

impl Clock {
    /// `trap_cost` is the time that the shortest run of a vCPU takes.
    pub(crate) fn new(
        kick: Kick,
        tsc_khz: u32,
        trap_cost: Duration,
        warnings: EventWarnings,
    ) -> io::Result<Self> {
        Ok(Self {
            pacer: Pacer::new(kick)?,
            stopwatch: Stopwatch::new(trap_cost),
            tsc_khz: tsc_khz.max(1).into(),
            counters: [Counter::default(); CounterId::COUNT],
            time: [0; 2],
            ring: Ring::Kernel,
            advance: 0,
            warnings,
            last_kick: 0,
            not_before: 0,
            unclocked: None,
            stopped: (Instant::now(), false),
            deadline: None,
            stale: false,
            armed: None,
            ticks: Ticks::default(),
            patience: 0,
        })
    }

    fn now(&self) -> u64 {
        self.time[0] + self.time[1]
    }

    fn cycles(&self, rings: Rings) -> u64 {
        let time = self.time[0] * u64::from(rings.kernel) + self.time[1] * u64::from(rings.user);
        (u128::from(time) * u128::from(self.tsc_khz) / 1_000_000) as u64
    }

    /// The guest time that `counter` needs to overflow, or zero.
    fn left(&self, counter: &Counter) -> u64 {
        self.nanoseconds(counter.target.saturating_sub(self.cycles(counter.rings)))
    }

    fn nanoseconds(&self, cycles: u64) -> u64 {
        cycles.saturating_mul(1_000_000).div_ceil(self.tsc_khz)
    }

    fn next_kick(&self) -> Option<u64> {
        let wanted = |counter: &Counter| {
            let overflow = self.now().saturating_add(self.left(counter));
            let next_look = |interval: u64| self.last_kick + interval.min(LONGEST_PERIOD);
            if counter.rings != Rings::ALL && counter.spacing > LONGEST_PERIOD {
                next_look(RING_TICK)
            } else if counter.offered || !counter.rings.contains(self.ring) {
                next_look(counter.spacing)
            } else if counter.rings == Rings::ALL {
                overflow
            } else {
                // The guest may never reload a counter that has wrapped.
                overflow.min(next_look(2 * counter.spacing))
            }
        };
        let earliest = self
            .counters
            .iter()
            .filter(|c| c.running)
            .map(wanted)
            .min()?;
        Some(
            earliest
                .max(self.not_before)
                .max(self.last_kick + SHORTEST_WAIT),
        )
    }

    /// Makes a counter overflow now if its ring has just come back, and it would do so before the
    /// next look. A timer tick may have reloaded it while it stood still. Waiting for a second kick
    /// in the same ring would slight code that often enters the kernel.
    fn catch_up(&mut self) {
        let waiting = self.counters.iter().filter(|counter| {
            counter.running
                && counter.rings != Rings::ALL
                && counter.rings.contains(self.ring)
                && counter.spacing <= LONGEST_PERIOD
                && self.left(counter) < counter.spacing / 2
        });
        let advance = waiting.map(|counter| self.left(counter)).max().unwrap_or(0);
        self.time[self.ring as usize] += advance;
        self.advance += advance;
    }

    /// Sets the pacer, unless it is close enough already.
    fn arm(&mut self, now: Instant, deadline: u64) -> io::Result<()> {
        let left = deadline
            .saturating_sub(self.now())
            .clamp(self.patience, 1 << 40);
        let slack = Duration::from_nanos(left / 32);
        // A little late is cheaper than a little early, which would take a second kick.
        let wait = Duration::from_nanos(left) + slack + 2 * self.stopwatch.trap_cost();
        // A cpu-clock event repeats, and must leave the thread time to stop it.
        let wait = wait.max(Duration::from_nanos(SHORTEST_WAIT) + 4 * self.stopwatch.trap_cost());
        let close = |armed: Instant| armed + slack >= now + wait && armed <= now + wait + slack;
        // With a frequency the guest stops its counters at each timer tick, which can set the pacer too.
        let next_tick = self.ticks.note(now);
        let can_wait = |armed| next_tick.is_some_and(|tick| (tick..now + wait).contains(&armed));
        if !self
            .armed
            .is_some_and(|armed| close(armed) || can_wait(armed))
        {
            self.pacer.set(Some(wait))?;
            self.armed = Some(now + wait);
        }
        Ok(())
    }
}

impl Source for Clock {
    fn configure(&mut self, counter: CounterId, program: Option<&Program>) {
        let backed = |program: &&Program| match program.event.kind {
            EventKind::Cycles | EventKind::RefCycles | EventKind::IbsOp { .. } => true,
            kind if kind.is_access() && program.precise => {
                self.warnings.once(
                    program.event,
                    "is sampled by time under the clock source, so its event count is of cycles; \
                     Config::counters = exact would count the accesses",
                );
                true
            }
            EventKind::LoadLatencyAux if program.precise => false,
            _ => {
                self.warnings.reads_zero(program.event, "clock");
                false
            }
        };
        let rings = program.filter(backed).map(|program| program.rings);
        let counter = &mut self.counters[counter.index()];
        counter.rings = rings.unwrap_or_default();
        counter.running &= rings.is_some();
        self.stale = true;
    }

    fn total(&mut self, counter: CounterId) -> u64 {
        self.cycles(self.counters[counter.index()].rings)
    }

    fn overflow_at(&mut self, id: CounterId, total: Option<u64>) {
        let counter = &mut self.counters[id.index()];
        counter.running = total.is_some() && counter.rings != Rings::default();
        if let Some(target) = total.filter(|target| *target != counter.target) {
            (counter.target, counter.offered) = (target, false);
        }
        (self.stale, self.patience) = (true, 0);
    }

    fn expect_spacing(&mut self, id: CounterId, events: u64) {
        self.counters[id.index()].spacing = self.nanoseconds(events);
    }
}

impl KickSource for Clock {
    fn entering(&mut self, now: Instant, traced: bool) -> io::Result<()> {
        if let (since, true) = self.stopped {
            let cost = now - since + self.stopwatch.trap_cost();
            let wait = (KICK_SPACING * cost).min(LONGEST_WAIT).as_nanos() as u64;
            // The rate limit on samples covers a trace's time.
            self.not_before = self
                .not_before
                .max(self.now() + if traced { 0 } else { wait });
        }
        if self.stale && !traced {
            (self.deadline, self.stale) = (self.next_kick(), false);
            if let Some(deadline) = self.deadline {
                self.arm(now, deadline)?;
            }
        }
        self.unclocked = (self.deadline.is_none() && !traced).then_some(now);
        if self.deadline.is_some() && !traced {
            self.stopwatch.start(now);
        } else if self.armed.is_none_or(|armed| armed <= now) && self.pacer.is_set() {
            // A pacer that the guest's handler or context switch outlasts is stopped only now.
            self.pacer.set(None)?;
            (self.armed, self.stale) = (None, true);
        }
        Ok(())
    }

    fn exited(&mut self, now: Instant) {
        self.stopped = (now, false);
        if let Some(since) = self.unclocked.take() {
            let rested = (now - since).as_nanos() as u64;
            self.not_before = self.not_before.saturating_sub(rested);
        }
        let run = self.stopwatch.stop(now);
        self.time[self.ring as usize] += run.saturating_sub(self.advance);
        self.advance = self.advance.saturating_sub(run);
    }

    fn kicked(&mut self, ring: Ring) -> bool {
        (self.armed, self.stale) = (None, true);
        let now = self.now();
        if self.deadline.is_none_or(|deadline| now < deadline) {
            let least = SHORTEST_WAIT / 4 + 2 * self.stopwatch.trap_cost().as_nanos() as u64;
            self.patience = (2 * self.patience).max(least).min(IDLE_WAIT);
            return false;
        }
        if std::mem::replace(&mut self.ring, ring) != ring {
            self.catch_up();
        }
        for index in 0..self.counters.len() {
            self.counters[index].offered = self.left(&self.counters[index]) == 0;
        }
        (self.last_kick, self.patience) = (self.now(), 0);
        self.stopped.1 = true;
        true
    }

    /// The time went into leaving and entering the guest, and is not the instruction's. A sample soon
    /// after would fall in the guest's PMU driver too, so it waits for any part of a period.
    fn kicked_in_trap(&mut self) -> bool {
        let running = self.counters.iter().filter(|counter| counter.running);
        let spacing = running.map(|counter| counter.spacing).min().unwrap_or(0);
        self.defer(Duration::from_nanos(
            self.now() % spacing.clamp(1, IDLE_WAIT),
        ));
        self.armed = None;
        false
    }

    fn defer(&mut self, wait: Duration) {
        self.not_before = self.not_before.max(self.now() + wait.as_nanos() as u64);
        self.stale = true;
    }
}

#[cfg(test)]
mod tests;
