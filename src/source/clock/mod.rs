// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Cycles from the guest's CPU time, for hosts without counters.
//!
//! Time goes to the ring in which the last kick found the vCPU. Kicks come at moments that only the
//! amount of guest time decides, so each ring's share is an unbiased estimate.

mod pacer;
mod stopwatch;

use std::io;
use std::time::{Duration, Instant};

pub(crate) use pacer::Pacer;
use stopwatch::Stopwatch;

use super::{Counting, Kick};
use crate::device::{Backing, Feature, Program, Source};
use crate::sample::{CounterId, Ring, Rings};
use crate::spec::event::EventKind;
use crate::spec::generation::COUNTER_WIDTH;

/// The shortest time between kicks, in nanoseconds like all guest time here.
const SHORTEST_WAIT: u64 = 100_000;
/// The guest also runs this many times as long as a kick took, up to `LONGEST_WAIT`. A kick that
/// finds the wrong ring takes no sample, so the floor between samples does not cover it.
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
    /// The guest time that `target` was away when it was set.
    period: u64,
    /// A kick has come since it overflowed.
    offered: bool,
}

/// The `clock` source of one vCPU.
pub(crate) struct Clock {
    pacer: Pacer,
    stopwatch: Stopwatch,
    tsc_khz: u64,
    counters: [Counter; CounterId::COUNT],
    /// The guest's time in ring 0, and in ring 3.
    time: [u64; 2],
    ring: Ring,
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
    /// The least to wait, which grows while kicks find that the guest has hardly run.
    patience: u64,
}

impl Clock {
    /// `trap_cost` is the time that the shortest run of a vCPU takes.
    pub(crate) fn new(kick: Kick, tsc_khz: u32, trap_cost: Duration) -> io::Result<Self> {
        Ok(Self {
            pacer: Pacer::new(kick)?,
            stopwatch: Stopwatch::new(trap_cost),
            tsc_khz: tsc_khz.max(1).into(),
            counters: [Counter::default(); CounterId::COUNT],
            time: [0; 2],
            ring: Ring::Kernel,
            last_kick: 0,
            not_before: 0,
            unclocked: None,
            stopped: (Instant::now(), false),
            deadline: None,
            stale: false,
            armed: None,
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
        let cycles = counter.target.saturating_sub(self.cycles(counter.rings));
        cycles.saturating_mul(1_000_000).div_ceil(self.tsc_khz)
    }

    fn next_kick(&self) -> Option<u64> {
        let wanted = |counter: &Counter| {
            let left = self.left(counter);
            if counter.rings != Rings::ALL && counter.period > LONGEST_PERIOD {
                (self.last_kick + RING_TICK).min(self.now().saturating_add(left.max(RING_TICK)))
            } else if counter.offered || !counter.rings.contains(self.ring) {
                self.last_kick + counter.period.min(LONGEST_PERIOD)
            } else {
                self.now().saturating_add(left)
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
        if !self.armed.is_some_and(close) {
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
            EventKind::Loads
            | EventKind::Stores
            | EventKind::LoadLatency
            | EventKind::StoreSampling
                if program.precise =>
            {
                true
            }
            EventKind::LoadLatencyAux => false,
            _ => {
                warn_once!(
                    "the guest counts an event that the clock source cannot measure, so it reads \
                     zero: use the hardware or the exact source"
                );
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
        let mut counter = self.counters[id.index()];
        counter.running = total.is_some() && counter.rings != Rings::default();
        if let Some(target) = total.filter(|target| *target != counter.target) {
            let wrapped =
                counter.offered && target.wrapping_sub(counter.target) == 1 << COUNTER_WIDTH;
            counter.target = target;
            // The guest's handler is about to reload it, and needs no looks at the ring meanwhile.
            if let left @ 1.. = self.left(&counter)
                && (!wrapped || counter.rings == Rings::ALL)
            {
                (counter.period, counter.offered) = (left, false);
            }
        }
        self.counters[id.index()] = counter;
        (self.stale, self.patience) = (true, 0);
    }
}

impl Counting for Clock {
    fn entering(&mut self, now: Instant, traced: bool) -> io::Result<()> {
        if let (since, true) = self.stopped {
            let cost = now - since + self.stopwatch.trap_cost();
            let wait = (KICK_SPACING * cost).min(LONGEST_WAIT).as_nanos() as u64;
            // A trace's time is the floor's business.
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
        self.time[self.ring as usize] += self.stopwatch.stop(now);
    }

    fn kicked(&mut self, ring: Ring) -> bool {
        (self.armed, self.stale) = (None, true);
        let now = self.now();
        if self.deadline.is_none_or(|deadline| now < deadline) {
            self.patience = (2 * self.patience).clamp(SHORTEST_WAIT / 4, IDLE_WAIT);
            return false;
        }
        for index in 0..self.counters.len() {
            let left = self.left(&self.counters[index]);
            let counter = &mut self.counters[index];
            (counter.offered, counter.period) = (left == 0, counter.period.max(left));
        }
        (self.ring, self.last_kick, self.patience) = (ring, now, 0);
        self.stopped.1 = true;
        true
    }

    fn defer(&mut self, wait: Duration) {
        self.not_before = self.not_before.max(self.now() + wait.as_nanos() as u64);
        self.stale = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::event::{Event, Selector};

    const MS: Duration = Duration::from_millis(1);

    /// A clock whose one counter samples ring 3 every cycle. Its signal is ignored by default.
    fn sampling() -> Clock {
        let mut clock = Clock::new(Kick::of_this_thread(libc::SIGURG), 1_000_000, MS / 2).unwrap();
        let event = Event {
            kind: EventKind::Cycles,
            selector: Selector::default(),
        };
        let program = Program {
            event,
            rings: Rings::USER,
            precise: false,
        };
        clock.configure(CounterId::IBS_OP, Some(&program));
        clock.overflow_at(CounterId::IBS_OP, Some(1));
        clock
    }

    #[test]
    fn kicks_that_find_the_wrong_ring_are_spaced_by_their_cost() {
        let (mut clock, now) = (sampling(), Instant::now());
        clock.entering(now, false).unwrap();
        clock.exited(now);
        clock.time[0] = clock.deadline.unwrap();
        assert!(clock.kicked(Ring::Kernel));
        clock.entering(now + MS, false).unwrap();
        assert_eq!(clock.deadline, Some(clock.now() + 6_000_000));
    }

    #[test]
    fn a_counter_that_wraps_is_looked_at_only_if_the_guest_does_not_reload_it() {
        let (mut clock, period) = (sampling(), 10_000_000);
        clock.overflow_at(CounterId::IBS_OP, Some(period));
        let kick_after = |clock: &mut Clock, wait: u64| {
            clock.deadline = clock.next_kick();
            assert_eq!(clock.deadline, Some(clock.now() + wait));
            clock.time[1] += wait;
            assert!(clock.kicked(Ring::User));
        };
        kick_after(&mut clock, period);
        clock.overflow_at(CounterId::IBS_OP, Some(period + (1 << COUNTER_WIDTH)));
        kick_after(&mut clock, period);
        kick_after(&mut clock, RING_TICK);
    }

    #[test]
    fn a_slow_sample_does_not_delay_a_later_profile() {
        let (mut clock, now) = (sampling(), Instant::now());
        clock.defer(100 * MS);
        clock.overflow_at(CounterId::IBS_OP, None);
        clock.entering(now, false).unwrap();
        clock.exited(now + 99 * MS);
        clock.overflow_at(CounterId::IBS_OP, Some(1));
        assert_eq!(clock.next_kick(), Some(1_000_000));
    }

    #[test]
    fn a_guest_that_starts_a_counter_is_not_taken_for_idle() {
        let mut clock = sampling();
        for _ in 0..10 {
            assert!(!clock.kicked(Ring::Kernel));
        }
        assert_eq!(clock.patience, IDLE_WAIT);
        clock.overflow_at(CounterId::IBS_OP, Some(1));
        assert_eq!(clock.patience, 0);
    }
}
