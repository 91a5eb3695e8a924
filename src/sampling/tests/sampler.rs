// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The ways from "due" to "delivered" or "dropped".

use super::*;
use crate::sample::Sample;

const PERIOD: u64 = 1_000_000;

/// Gives these answers in turn, and must not be asked again.
fn script<const N: usize>(answers: [Answer; N]) -> impl Provider {
    let mut answers = answers.into_iter();
    Scripted(move |_: &mut Stopped| answers.next().expect("one question too many"))
}

fn at(ip: u64) -> Answer {
    Answer::Sample(Sample {
        ip,
        exact: true,
        ..Sample::default()
    })
}

fn due<const R: usize, const T: usize>(records: [Answer; R], tracer: [Answer; T]) -> Guest {
    let mut guest = Guest::new(Some(Box::new(script(records))), script(tracer));
    guest.start(CYCLES, PERIOD);
    guest.run(PERIOD);
    guest
}

#[test]
fn a_record_is_awaited_with_the_source_kicking_on() {
    let mut guest = due([Answer::Later, at(1)], []);
    guest.stop(Stop::Kick);
    assert!(guest.wait.is_some() && guest.drain().is_empty());
    guest.stop(Stop::Kick);
    assert_eq!(guest.drain(), [1]);
}

#[test]
fn the_tracer_serves_what_the_records_pass_on() {
    let mut guest = due([Answer::Later, Answer::Pass], [Answer::Later, at(2)]);
    for why in [Stop::Kick, Stop::Kick, Stop::Breakpoint] {
        guest.stop(why);
    }
    assert_eq!(guest.drain(), [2]);
}

#[test]
fn no_trace_starts_in_the_guests_pmu_driver() {
    let mut guest = due([Answer::Later, Answer::Pass, Answer::Pass], [at(3)]);
    for why in [Stop::Msr, Stop::Kick, Stop::Msr] {
        guest.stop(why);
    }
    assert!(guest.drain().is_empty());
    guest.stop(Stop::Kick);
    assert_eq!(guest.drain(), [3]);
}

#[test]
fn an_overflow_waits_for_the_ring_that_it_counts() {
    let mut guest = due([at(4)], []);
    guest.vcpu.cpu.ring = Ring::Kernel;
    guest.stop(Stop::Kick);
    assert_eq!(guest.wait, Some(Duration::ZERO));
    guest.vcpu.cpu.ring = Ring::User;
    guest.stop(Stop::Kick);
    assert_eq!(guest.drain(), [4]);
}

#[test]
fn a_failed_trace_is_tried_again_after_a_pause() {
    let mut guest = due([Answer::Pass, Answer::Pass], [Answer::Pass, at(5)]);
    guest.stop(Stop::Kick);
    guest.stop(Stop::Kick);
    assert!(guest.drain().is_empty());
    guest.run_to_kick();
    assert_eq!(guest.drain(), [5]);
}

#[test]
fn a_cancelled_overflow_stays_due_until_the_guest_wipes_it_out() {
    let mut guest = due([Answer::Pass], [Answer::Later]);
    guest.stop(Stop::Kick);
    guest.sampler.cancel(&mut guest.device, &mut *guest.tracer);
    assert!(!guest.device.due().is_empty());
    guest.write(COUNTER, WRAP - PERIOD);
    let tally = guest.device.take_tally();
    assert_eq!((tally.samples, tally.dropped), (0, 1));
}
