// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The one limit on how often a guest is sampled.
//!
//! A sample costs exits, and so does the guest's interrupt handler. Linux cannot be talked into
//! asking for fewer: with a frequency it *shortens* the period when samples come late. So each
//! counter gets a stride, and is served once in that many periods. The stride changes slowly,
//! because a profile's shares are right only while it holds.
//!
//! A stride takes a few samples to find, and a hostile guest could outwit it. So each sample is also
//! followed by a pause in which no other starts.

use std::time::{Duration, Instant};

use super::provider::{Stop, Stopped};
use crate::device::{Backlog, Overflow};
use crate::sample::{CounterId, CounterSet};
use crate::warnings::Warnings;

/// The guest is to run this many times as long as a sample takes.
const RUN_PER_COST: u32 = 5;
/// Where samples would then be further apart than this, it runs only as long as one takes.
const SPARSE: Duration = Duration::from_millis(16);

/// With a frequency, Linux shortens the period after each late sample, unless the last one was two
/// timer ticks ago. That would feed on itself, so a host that comes near this spacing keeps it.
const TWO_TICKS: Duration = Duration::from_millis(8);

/// Linux throttles an event whose interrupts are slow: it stops the counter until the next timer tick.
/// With ticks of 4 ms, samples this far apart leave about a twentieth of the events uncounted. They
/// stay closer if their records would fill over half of the guest's buffer.
const THROTTLED: Duration = Duration::from_millis(64);

/// Bounds the rate of samples, and so of interrupts, at 10,000 a second for each vCPU.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
/// Keeps one stalled sample from silencing a profile.
const LONGEST_COST: Duration = Duration::from_millis(100);

/// Counters that start this long after an interrupt are started by something other than its handler.
const LONGEST_HANDLER: Duration = Duration::from_secs(1);

/// The samples over which the cost is averaged, and the stride.
const COST_MEMORY: u32 = 32;
const STRIDE_MEMORY: u32 = 64;

/// Counters that have stood still for this long may start another profile.
const IDLE: Duration = Duration::from_millis(50);
/// A stride is reported once it has lasted this long. Linux starts every frequency with a period
/// of 1, and corrects that at its next timer tick.
const SETTLED: Duration = Duration::from_millis(20);

/// The samples of one counter since its profile began.
#[derive(Clone, Copy, Default)]
struct Profile {
    overflow: Option<Overflow>,
    /// Whether the limit applies to it.
    limited: bool,
    samples: u32,
    stride: f64,
    /// The period at the last sample, and how often it has changed.
    period: u64,
    changes: u32,
    /// The counters' running time when it began, and at its last sample.
    began: Duration,
    sampled: Duration,
}

/// An interrupt that the guest has yet to finish with.
#[derive(Clone, Copy)]
struct Interrupt {
    /// When its sample began, and when that was delivered.
    started: Instant,
    raised: Instant,
    /// Whether the handler has stopped the counters.
    entered: bool,
    /// The counters whose records add up to their counts, and whether the handler has throttled one.
    complete: CounterSet,
    throttled: bool,
}

/// Spaces out one vCPU's samples.
pub(crate) struct RateLimiter {
    /// Whether a fixed period is served in full, whatever that costs.
    exact: bool,
    trap_cost: Duration,
    warnings: Warnings,
    profiles: [Profile; CounterId::COUNT],
    /// The mean time from a kick to the end of the guest's handler, and the samples in that mean.
    cost: Duration,
    costs: u32,
    /// The share of those samples after which the guest throttled the counter.
    throttled: f64,
    interrupt: Option<Interrupt>,
    paused_until: Option<Instant>,
    /// The least time from the start of the last sample to the next.
    spacing: Duration,
    /// The time for which any counter has run, as of `changed`.
    ran: Duration,
    running: bool,
    changed: Option<Instant>,
    rng: fastrand::Rng,
}

impl RateLimiter {
    /// A limit on every counter, where an exit that does nothing takes `trap_cost`.
    pub(crate) fn new(trap_cost: Duration, warnings: Warnings) -> Self {
        Self {
            exact: false,
            trap_cost,
            warnings,
            profiles: [Profile::default(); CounterId::COUNT],
            cost: Duration::ZERO,
            costs: 0,
            throttled: 0.0,
            interrupt: None,
            paused_until: None,
            spacing: Duration::ZERO,
            ran: Duration::ZERO,
            running: false,
            changed: None,
            rng: fastrand::Rng::with_seed(0),
        }
    }

    /// Limits only counters with a frequency. It suits a source whose counters move only when the
    /// guest's program does, so that any fixed period lets that program advance.
    pub(crate) fn only_frequencies(self) -> Self {
        Self {
            exact: true,
            ..self
        }
    }

    /// How much longer no sample may start.
    pub(super) fn pause(&self, now: Instant) -> Duration {
        self.paused_until
            .map_or(Duration::ZERO, |until| until - now)
    }

    /// Takes note of a stop. Returns whether it ended the guest's interrupt handler.
    pub(super) fn stopped(&mut self, guest: &mut Stopped) -> bool {
        match guest.why {
            Stop::Msr | Stop::Pause => self.follow_counters(guest),
            Stop::Kick => self.drop_stale_strides(guest),
            Stop::Breakpoint | Stop::GuestTrap => {}
        }
        let Some(interrupt) = self.interrupt.as_mut().filter(|_| guest.why == Stop::Msr) else {
            return false;
        };
        interrupt.throttled |= (interrupt.complete.iter()).any(|id| guest.device.is_left_off(id));
        if !self.running {
            interrupt.entered = true;
            return false;
        }
        // A handler that leaves the counters running, or stopped, gives no sign of its end.
        let ended = if interrupt.entered && guest.now - interrupt.raised < LONGEST_HANDLER {
            guest.now
        } else {
            interrupt.raised
        };
        let cost = ended - interrupt.started;
        self.finish(cost, guest.now);
        true
    }

    fn ran(&self, now: Instant) -> Duration {
        let since = self.changed.filter(|_| self.running);
        self.ran + since.map_or(Duration::ZERO, |since| now - since)
    }

    /// Keeps the counters' running time.
    fn follow_counters(&mut self, guest: &mut Stopped) {
        let running = !guest.device.running().is_empty();
        if running == self.running {
            return;
        }
        // After a rest, a fixed period may follow a frequency on the same counter.
        if running && self.exact && self.changed.is_some_and(|since| guest.now - since > IDLE) {
            CounterId::all().for_each(|counter| self.restart(counter, None, guest));
        }
        (self.ran, self.running, self.changed) = (self.ran(guest.now), running, Some(guest.now));
    }

    /// The running time that is wanted between two samples.
    fn interval(&self) -> Duration {
        (RUN_PER_COST * self.cost)
            .min(SPARSE)
            .max(self.cost)
            .max(self.spacing * 5 / 4)
            .max(2 * SHORTEST_PAUSE)
    }

    /// Ends any stride that has held an overflow back for far too long.
    fn drop_stale_strides(&mut self, guest: &mut Stopped) {
        let (ran, patience) = (
            self.ran(guest.now),
            8 * self.interval().max(THROTTLED.mul_f64(self.throttled)) + IDLE,
        );
        for counter in guest.device.running().iter() {
            let profile = &mut self.profiles[counter.index()];
            if guest.device.backlog(counter).skips_periods() && ran > profile.sampled + patience {
                guest.device.set_stride(counter, None, guest.source);
            }
        }
    }

    fn restart(&mut self, counter: CounterId, overflow: Option<Overflow>, guest: &mut Stopped) {
        let ran = self.ran(guest.now);
        let profile = &mut self.profiles[counter.index()];
        *profile = Profile {
            overflow,
            limited: !self.exact || profile.limited && profile.overflow == overflow,
            samples: 0,
            stride: 1.0,
            period: 0,
            changes: 0,
            began: ran,
            sampled: ran,
        };
        guest.device.set_stride(counter, None, guest.source);
        self.costs = 0;
    }

    /// `counter` is about to get a sample that began at `started`, and that `repeats` for the
    /// periods before it, or does not.
    pub(super) fn serving(
        &mut self,
        counter: CounterId,
        started: Instant,
        repeats: bool,
        guest: &mut Stopped,
    ) {
        let (backlog, overflow) = (
            *guest.device.backlog(counter),
            guest.device.describe(counter),
        );
        // rr tries the shortest period and then counts with the same event, before it relies on each
        // overflow.
        self.profiles[counter.index()].limited &= !(self.exact && backlog.was_lent);
        if backlog.stride.is_none() || self.profiles[counter.index()].overflow != overflow {
            self.restart(counter, overflow, guest);
        }
        let profile = &mut self.profiles[counter.index()];
        let changed = std::mem::replace(&mut profile.period, backlog.period) != backlog.period;
        profile.changes = profile.changes.saturating_add(changed.into());
        let has_frequency = profile.changes > 2 && profile.changes > profile.samples / 2;
        let is_late = backlog.skips_periods() && !repeats;
        let is_slow = RUN_PER_COST * self.cost > TWO_TICKS / 4;
        self.spacing = TWO_TICKS * u32::from(has_frequency && is_late && is_slow);

        let (ran, interval) = (self.ran(started), self.interval());
        let profile = &mut self.profiles[counter.index()];
        let precise = overflow.is_some_and(|overflow| overflow.program.precise);
        profile.limited |= has_collapsed(&backlog, counter, precise);
        let elapsed = ran.saturating_sub(profile.sampled);
        if profile.limited && profile.samples > 0 && !elapsed.is_zero() {
            // Bounded steps, which shrink, find the stride quickly and then hold it.
            let stride_for = |time: Duration| backlog.periods() * time.div_duration_f64(elapsed);
            let spared =
                stride_for(THROTTLED.mul_f64(self.throttled)).min(backlog.capacity as f64 / 2.0);
            let ideal = stride_for(interval).max(spared);
            if profile.samples < 4 {
                // A very short period starts from what the pause has skipped anyway.
                profile.stride = profile.stride.max(backlog.periods().min(ideal));
            }
            let step = (ideal / profile.stride).clamp(1.0 / 8.0, 8.0);
            let gain = 1.0 / f64::from(profile.samples.min(STRIDE_MEMORY));
            profile.stride = (profile.stride * step.powf(gain)).clamp(1.0, 1e12);
        }
        profile.samples = profile.samples.saturating_add(1);
        if backlog.skips_periods() && backlog.periods() >= 2.0 && ran > profile.began + SETTLED {
            self.warn(repeats);
        }
    }

    fn warn(&self, repeats: bool) {
        let consequence = match repeats {
            true => {
                "each PEBS record is repeated for the periods that it stands for: the shares \
                     hold, but perf counts more samples than were taken"
            }
            false => {
                "some periods get none: the shares hold, but the profile's event count is \
                      too low"
            }
        };
        let message = format_args!(
            "the guest asks for more samples than this host can take, so {consequence}; a longer \
             period (perf record -c or -F) avoids that"
        );
        self.warnings.once_for(repeats.into(), message);
    }

    /// `counters` have got the sample that began at `started`, and that `repeats` or does not.
    pub(super) fn served(
        &mut self,
        counters: CounterSet,
        started: Instant,
        repeats: bool,
        guest: &mut Stopped,
    ) {
        // An IBS sample stops its own counter.
        self.follow_counters(guest);
        for counter in counters.iter() {
            let ran = self.ran(guest.now);
            let profile = &mut self.profiles[counter.index()];
            profile.sampled = ran;
            // An uneven stride stays out of step with the program's loops.
            let stride = 1.0 + (profile.stride - 1.0) * (0.875 + self.rng.f64() / 4.0);
            guest.device.set_stride(counter, Some(stride), guest.source);
        }
        self.missed(started, guest.now);
        if guest.device.has_pmi() {
            let (raised, entered) = (guest.now, !self.running);
            self.interrupt = Some(Interrupt {
                started,
                raised,
                entered,
                complete: counters.iter().filter(|_| repeats).collect(),
                throttled: false,
            });
        } else {
            self.finish(guest.now - started, guest.now);
        }
    }

    /// The time since `started` went into a sample, which the guest may not have got.
    pub(super) fn missed(&mut self, started: Instant, now: Instant) {
        self.paused_until = Some(now + (now - started).clamp(SHORTEST_PAUSE, LONGEST_COST));
    }

    /// A sample took `spent` between its first exit and its last.
    fn finish(&mut self, spent: Duration, now: Instant) {
        let cost = (spent + 2 * self.trap_cost).min(LONGEST_COST);
        self.costs = (self.costs + 1).min(COST_MEMORY);
        // A handler that the host preempts says little about the next one.
        let cost = if self.costs > 4 {
            cost.min(4 * self.cost)
        } else {
            cost
        };
        self.cost = (self.cost * (self.costs - 1) + cost) / self.costs;
        let pause = (self.cost / 2).max(self.spacing.saturating_sub(spent));
        self.paused_until = Some(now + pause.max(SHORTEST_PAUSE));
        let throttled = self
            .interrupt
            .take()
            .is_some_and(|interrupt| interrupt.throttled);
        self.throttled += (f64::from(throttled) - self.throttled) / f64::from(self.costs);
    }
}

/// Whether the guest has answered an overflow with a period to which Linux raises all shorter ones.
/// Every frequency starts there, and comes back if its samples are late.
fn has_collapsed(backlog: &Backlog, counter: CounterId, precise: bool) -> bool {
    backlog.reloaded
        && match backlog.period {
            ..=2 => true,
            // The limit for IBS depends on the kernel's version.
            16 | 144 => counter == CounterId::IBS_OP,
            // The limit for the most precise PEBS.
            128 => precise && counter != CounterId::IBS_OP,
            _ => false,
        }
}
