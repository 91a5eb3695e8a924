// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! When the clock kicks, and to which ring it gives the time.

use super::*;
use crate::spec::event::{Event, Selector};
use crate::spec::models::Model;

const MS: Duration = Duration::from_millis(1);

/// A clock whose one counter samples ring 3 every cycle. Its signal is ignored by default.
fn sampling() -> Clock {
    let mut clock = Clock::new(
        Kick::of_this_thread(libc::SIGURG),
        1_000_000,
        MS / 2,
        EventWarnings::of(Model::Srf),
    )
    .unwrap();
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

/// Runs the guest up to the clock's next kick, which finds it in `ring`. Returns the time.
fn run_to_kick(clock: &mut Clock, ring: Ring) -> u64 {
    clock.deadline = clock.next_kick();
    let wait = clock.deadline.unwrap() - clock.now();
    clock.time[clock.ring as usize] += wait;
    assert!(clock.kicked(ring));
    wait
}

#[test]
fn a_counter_that_the_guest_does_not_reload_is_still_looked_at() {
    let (mut clock, period) = (sampling(), 10_000_000);
    clock.overflow_at(CounterId::IBS_OP, Some(period));
    clock.expect_spacing(CounterId::IBS_OP, period);
    assert_eq!(run_to_kick(&mut clock, Ring::User), period);
    assert_eq!(run_to_kick(&mut clock, Ring::User), period);
    clock.overflow_at(CounterId::IBS_OP, Some(period + (1 << 48)));
    assert_eq!(run_to_kick(&mut clock, Ring::User), 2 * period);
}

#[test]
fn the_kick_that_finds_the_ring_again_is_a_sample_although_a_tick_reloaded_the_counter() {
    let (mut clock, period, spacing) = (sampling(), 250_000, 8_000_000);
    clock.overflow_at(CounterId::IBS_OP, Some(period));
    clock.expect_spacing(CounterId::IBS_OP, spacing);
    assert_eq!(run_to_kick(&mut clock, Ring::Kernel), spacing);
    assert_eq!(clock.total(CounterId::IBS_OP), 0);
    assert_eq!(run_to_kick(&mut clock, Ring::User), spacing);
    assert_eq!(
        (clock.total(CounterId::IBS_OP), clock.advance),
        (period, period)
    );
}

#[test]
fn a_kick_that_falls_in_a_pmu_trap_is_taken_within_the_next_period() {
    let (mut clock, period) = (sampling(), 1_000_000);
    clock.expect_spacing(CounterId::IBS_OP, period);
    (clock.ring, clock.time) = (Ring::User, [0, 7_300_000]);
    assert!(!clock.kicked_in_trap());
    assert_eq!(run_to_kick(&mut clock, Ring::User), 300_000);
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

#[test]
fn a_pacer_that_would_fire_early_is_left_to_the_next_timer_tick() {
    let (mut clock, start) = (sampling(), Instant::now());
    // The guest wants its kick 100 ms after each tick, so the pacer is soon too early.
    let mut restart = |millis| {
        clock.arm(start + millis * MS, 100_000_000).unwrap();
        (clock.armed.unwrap() - start).as_millis() - 104
    };
    // It is set until the ticks are known, and again before it would fire.
    assert_eq!([0, 4, 8, 12].map(&mut restart), [0, 4, 4, 4]);
    assert!((4..=25).all(|tick| restart(4 * tick) == 4));
    assert_eq!(restart(104), 104);
}
