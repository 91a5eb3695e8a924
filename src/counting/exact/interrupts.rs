// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Decides when the guest's interrupts, which wait while ring 3 runs, get a chance to come in.

use std::time::{Duration, Instant};

use super::counts::Totals;
use crate::guest::Vcpu;

/// How long the guest's interrupts wait for the next chance to come in.
const PARK_INTERVAL: Duration = Duration::from_millis(2);
/// They also wait for this many stops, so that a slow host still gets the program somewhere.
const PARK_STOPS: u32 = 16;
/// Interrupts also wait while an overflow is this near. The last rounds of a loop take an exit each,
/// so ticks would gather there, and each lets Linux move the overflow by up to 128 events.
const NEAR_OVERFLOW: u64 = 256;
/// One interrupt takes up the chance that all of them get, so one sample or long stay in the copy out of
/// this many brings a second. With a frequency, Linux takes the period from the events since its last
/// tick. A rare tick would make that leap, and the few samples after it would outweigh all others.
pub(super) const SECOND_CHANCE_EVERY: u32 = 4;
/// The x2APIC's register of the pending interrupts 0xe0 to 0xff, and the half of it in which Linux has
/// those that a processor sends.
pub(super) const X2APIC_IRR_TOP: u32 = 0x827;
const PROCESSOR_VECTORS: u64 = 0xffff_0000;

/// A stop of the vCPU, and what has led to it.
pub(super) struct Occasion {
    pub(super) now: Instant,
    pub(super) in_ring_3: bool,
    /// Interrupts were blocked on the way to it.
    pub(super) was_blocked: bool,
    /// An overflow has been served, or something other than a breakpoint has stopped the vCPU.
    pub(super) is_urgent: bool,
    /// One interrupt is sure to be waiting, and others may be too.
    pub(super) is_crowded: bool,
}

pub(super) struct Interrupts {
    /// When they were last open, and the stops since.
    opened: Instant,
    stops: u32,
    /// The crowded chances since the last second one.
    pub(super) first_chances: u32,
    /// The guest has got a PMI, and has not been back in ring 3 since.
    pub(super) in_handler: bool,
}

impl Interrupts {
    pub(super) fn new() -> Self {
        Self {
            opened: Instant::now(),
            stops: 0,
            first_chances: 0,
            in_handler: false,
        }
    }

    /// Whether they come in now, while the vCPU is parked.
    pub(super) fn come_in(&mut self, at: &Occasion, totals: &Totals) -> bool {
        if !at.was_blocked {
            (self.opened, self.stops) = (at.now, 0);
        }
        self.stops += 1;
        let overdue = at.now - self.opened > PARK_INTERVAL && self.stops > PARK_STOPS;
        let can_wait =
            self.stops <= 2 * NEAR_OVERFLOW as u32 && totals.overflows_within(NEAR_OVERFLOW);
        let second_chance = at.in_ring_3 && at.was_blocked && self.come_in_next();
        self.first_chances = match second_chance {
            true => 0,
            false => self.first_chances.saturating_add(at.is_crowded.into()),
        };
        at.in_ring_3 && (at.is_urgent || second_chance || overdue && !can_wait)
    }

    /// `vcpu` is about to return to ring 3.
    ///
    /// A PMI's handler may not send a signal, so Linux leaves that to an interrupt that it sends itself.
    /// If that waited with the others, the program would run far past its overflow.
    pub(super) fn returning(&mut self, vcpu: &dyn Vcpu) {
        let is_pending = |requests| requests & PROCESSOR_VECTORS != 0;
        if std::mem::take(&mut self.in_handler) && vcpu.msr(X2APIC_IRR_TOP).is_none_or(is_pending) {
            self.first_chances = SECOND_CHANCE_EVERY;
        }
    }

    /// Whether they come in after the program's next instruction.
    pub(super) fn come_in_next(&self) -> bool {
        self.first_chances >= SECOND_CHANCE_EVERY
    }
}
