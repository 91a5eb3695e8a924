// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Profiles that ask for fewer samples than the host can take, and for more.

use super::*;
use crate::sample::Sample;

const MILLISECOND: u64 = 1_000_000;
/// What the guest's interrupt handler takes.
const HANDLER: Duration = Duration::from_micros(300);

fn guest(repeatable: bool) -> Guest {
    let sample = Sample {
        repeatable,
        ..Sample::default()
    };
    Guest::new(
        None,
        Scripted(move |_: &mut Stopped| Answer::Sample(sample.clone())),
    )
}

struct Outcome {
    /// The periods that passed, and those for which the guest got a sample or a record.
    periods: u64,
    seen: u64,
    /// The guest's time between its interrupts.
    gaps: Vec<u64>,
}

/// Profiles two seconds of the guest's time.
fn profile(guest: &mut Guest, select: u64, period: u64) -> Outcome {
    guest.start(select, period);
    let (mut ran, mut seen, mut gaps, mut gap) = (0, 0, Vec::new(), 0);
    while ran < 2000 * MILLISECOND {
        gap += guest.run_to_kick();
        if guest.device.take_pmi().is_none() {
            continue;
        }
        guest.write(GLOBAL, 0);
        guest.now += HANDLER;
        guest.write(ACK, 1 | 1 << 62);
        match select & INT {
            0 => seen += guest.drain().len() as u64,
            _ => {
                guest.write(COUNTER, WRAP - period);
                seen += 1;
            }
        }
        guest.write(GLOBAL, 1);
        ran += gap;
        gaps.push(std::mem::take(&mut gap));
    }
    let periods = ran / period;
    Outcome {
        periods,
        seen,
        gaps,
    }
}

#[test]
fn a_period_that_the_host_can_serve_loses_nothing() {
    for select in [CYCLES, CYCLES | INT] {
        let mut guest = guest(true);
        let outcome = profile(&mut guest, select, 4 * MILLISECOND);
        let tally = guest.device.take_tally();
        assert_eq!((outcome.seen, tally.samples), (500, 500));
        assert_eq!(
            (tally.dropped, tally.repeated, guest.warnings.count()),
            (0, 0, 0)
        );
    }
}

#[test]
fn every_period_is_a_sample_a_repeat_or_counted_as_dropped() {
    for period in [1, 1000, 100_000] {
        for (select, repeatable) in [(CYCLES | INT, true), (CYCLES, true), (LOADS, false)] {
            let mut guest = guest(repeatable);
            let outcome = profile(&mut guest, select, period);
            let tally = guest.device.take_tally();
            assert_eq!(outcome.seen, tally.samples + tally.repeated);
            let error = outcome.periods.abs_diff(outcome.seen + tally.dropped);
            assert!(
                error <= outcome.periods / 100,
                "{period}, {select:#x}: {tally:?}"
            );
            assert_eq!(tally.repeated > 0, select == CYCLES);
            assert_eq!(guest.warnings.count(), 1);
        }
    }
}

#[test]
fn a_precise_profile_of_cycles_adds_up() {
    let outcome = profile(&mut guest(true), CYCLES, 100_000);
    assert!(outcome.seen.abs_diff(outcome.periods) <= outcome.periods / 100);
}

#[test]
fn a_profile_gets_no_records_for_the_periods_of_the_one_before() {
    const PERIOD: u64 = 100_000;
    let mut guest = guest(true);
    profile(&mut guest, CYCLES, PERIOD);
    guest.device.take_tally();
    guest.run(10 * PERIOD);
    // Linux restarts the counter itself if each record is to interrupt.
    guest.start(CYCLES, PERIOD);
    guest.poke(DS + 0x40, &[0]);
    let periods = guest.run_to_kick() / PERIOD;
    assert_eq!(guest.drain().len() as u64, periods);
    let dropped = guest.device.take_tally().dropped;
    assert!((10..=11).contains(&dropped), "{dropped}");
}

/// A profile's shares are right only if each sample stands for the same time.
#[test]
fn the_guest_runs_five_times_as_long_as_its_samples_take_and_steadily() {
    let wanted = 5 * HANDLER.as_nanos() as u64;
    for period in [1, 1000, 100_000] {
        let gaps = profile(&mut guest(true), CYCLES | INT, period).gaps;
        for gap in &gaps[10..] {
            assert!(gap.abs_diff(wanted) <= wanted / 4, "period {period}: {gap}");
        }
    }
}

#[test]
fn a_handler_that_never_ends_does_not_delay_the_next_profile() {
    let mut guest = guest(true);
    guest.start(CYCLES | INT, MILLISECOND);
    guest.run_to_kick();
    assert!(guest.device.take_pmi().is_some());
    guest.write(GLOBAL, 0);
    guest.now += Duration::from_secs(5);
    guest.start(CYCLES | INT, MILLISECOND);
    assert_eq!(guest.run_to_kick(), MILLISECOND);
}

#[test]
fn late_samples_at_a_frequency_stay_two_ticks_apart() {
    let mut guest = guest(true);
    guest.start(CYCLES | INT, 100_000);
    let mut times = Vec::new();
    while times.len() < 100 {
        guest.run_to_kick();
        if guest.device.take_pmi().is_some() {
            times.push(guest.now);
            guest.write(GLOBAL, 0);
            guest.now += 2 * HANDLER;
            guest.write(ACK, 1);
            guest.write(COUNTER, WRAP - 100_000 - times.len() as u64);
            guest.write(GLOBAL, 1);
        }
    }
    for pair in times[10..].windows(2) {
        assert!(
            (8..16).contains(&(pair[1] - pair[0]).as_millis()),
            "{pair:?}"
        );
    }
}

#[test]
fn a_guest_that_throttles_each_sample_loses_few_events() {
    const TO_NEXT_TICK: Duration = Duration::from_millis(2);
    let mut guest = guest(true);
    guest.start(CYCLES, 250_000);
    let (began, mut stopped) = (guest.now, Duration::ZERO);
    while guest.now - began < Duration::from_secs(2) {
        guest.run_to_kick();
        if guest.device.take_pmi().is_some() {
            guest.write(GLOBAL, 0);
            guest.write(ACK, 1 | 1 << 62);
            guest.drain();
            guest.write(SELECT, CYCLES & !ENABLE);
            guest.write(GLOBAL, 1);
            guest.now += TO_NEXT_TICK;
            stopped += TO_NEXT_TICK;
            guest.write(SELECT, CYCLES);
        }
    }
    assert!((50..=80).contains(&stopped.as_millis()), "{stopped:?}");
}

#[test]
fn a_stride_ends_with_its_profile() {
    let mut guest = guest(true);
    profile(&mut guest, CYCLES | INT, 1000);
    let outcome = profile(&mut guest, CYCLES | INT, 4 * MILLISECOND);
    assert_eq!((outcome.seen, outcome.periods), (500, 500));
}

#[test]
fn exact_counts_limit_only_a_period_that_has_collapsed() {
    for (period, limited) in [(2, true), (100_000, false)] {
        let mut guest = guest(true);
        let limiter = RateLimiter::new(Duration::ZERO, Warnings::default()).only_frequencies();
        guest.sampler = Sampler::new(None, limiter);
        profile(&mut guest, CYCLES | INT, period);
        let backlog = guest.device.backlog(CounterId::general(0).unwrap());
        assert_eq!(backlog.skips_periods(), limited, "{period}");
    }
}

/// Whether a fixed period is limited under the exact source, after `script`.
fn is_limited_after(script: impl FnOnce(&mut Guest)) -> bool {
    let mut guest = guest(true);
    let limiter = RateLimiter::new(Duration::ZERO, Warnings::default()).only_frequencies();
    guest.sampler = Sampler::new(None, limiter);
    script(&mut guest);
    profile(&mut guest, CYCLES | INT, 100_000);
    let backlog = guest.device.backlog(CounterId::general(0).unwrap());
    backlog.skips_periods()
}

#[test]
fn exact_counts_lose_their_limit_once_the_counter_has_only_counted() {
    assert!(is_limited_after(|guest| _ = profile(guest, CYCLES | INT, 2)));
    assert!(!is_limited_after(|guest| {
        profile(guest, CYCLES | INT, 2);
        guest.start(CYCLES | INT, (1 << 47) - 1);
    }));
}

#[test]
fn single_overflows_of_the_shortest_period_are_no_frequency() {
    assert!(!is_limited_after(|guest| {
        for _ in 0..3 {
            guest.start(CYCLES | INT, 2);
            guest.run(2);
            guest.now += HANDLER;
            guest.stop(Stop::Kick);
            assert!(guest.device.take_pmi().is_some());
            guest.write(ACK, 1);
            guest.write(COUNTER, WRAP - 2);
        }
    }));
}
