// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Periods, and the signals that end them.

use super::*;

/// A return, of which each round has one.
const RETURNS: u64 = 0x08c4;

impl Rig {
    pub(super) fn set_period(&mut self, id: CounterId, period: u64) {
        let total = self.source.total(id);
        self.source.overflow_at(id, Some(total + period));
        self.source.expect_spacing(id, period);
    }

    /// Runs to a kick at which `id` may be sampled, and asserts that this took `period` rounds.
    #[track_caller]
    fn assert_kicks_after(&mut self, id: CounterId, period: u64) {
        let before = self.guest.rounds_left();
        assert_eq!(self.enter(), Exit::Kick);
        assert!(self.source.kicked(Ring::User));
        assert_eq!(self.source.at_their_events(), CounterSet::of(id));
        // It may stop before or after its round is counted.
        let rounds = before - self.guest.rounds_left();
        let skid = (period - 1..=period + 1).any(|known| is_right(rounds, known));
        assert!(skid, "{rounds} of {period}");
    }
}

#[test]
#[ignore = "needs a PMU"]
fn each_overflow_kicks_at_its_event() {
    let (mut rig, id) = (Rig::new(), general(0));
    rig.count(id, RETURNS);
    rig.guest
        .start(Lap::new(Loop::Plain, 1_000_000), CODE[0], DATA[0]);
    for period in [1000, 150_000, 7] {
        rig.now += RETRY;
        rig.set_period(id, period);
        rig.assert_kicks_after(id, period);
    }
    assert_eq!(rig.faults(), Faults::default());
}

#[test]
#[ignore = "needs a PMU"]
fn a_deferred_overflow_kicks_again_at_an_event_and_not_at_the_timer() {
    let (mut rig, id) = (Rig::new(), general(0));
    rig.count(id, RETURNS);
    rig.set_period(id, 500);
    rig.guest.start(LAP, CODE[0], DATA[0]);
    rig.assert_kicks_after(id, 500);
    rig.source.defer(RETRY);
    assert_eq!(rig.enter(), Exit::Out);

    // The timer finds the guest in a loop without returns.
    rig.now += RETRY;
    rig.source.exited(rig.now);
    assert!(!rig.source.kicked(Ring::User));
    rig.guest
        .start(Lap::new(Loop::Mishaps, 1000), CODE[0], DATA[0]);
    assert_eq!(rig.enter(), Exit::Out);
    assert!(!rig.source.kicked(Ring::User));

    rig.guest.start(LAP, CODE[0], DATA[0]);
    rig.assert_kicks_after(id, 500);
}
