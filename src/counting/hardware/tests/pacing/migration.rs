// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest moves from a host with counters to one with only the clock, and back.

use super::*;
use crate::counting::clock::{self, Clock};
use crate::device::{Backing, Device, Profile, StateError};

const COUNTER: u32 = 0x4c1;
const START: u64 = (1 << 48) - (1 << 32);

/// The profiles of a host with counters and of one without, the first within `baseline`.
fn profiles(baseline: Option<Backing>) -> [Profile; 2] {
    let spr = Model::Spr.identity();
    let mut backing = host(spr).backing(spr, &EventPolicy::default());
    backing.features = backing
        .features
        .intersection(baseline.unwrap_or(backing).features);
    [backing, clock::backing()].map(|backing| Profile::new(spr, backing))
}

fn clock() -> Clock {
    Clock::new(
        Kick::of_this_thread(libc::SIGURG),
        1_000_000,
        Duration::ZERO,
        EventWarnings::of(Model::Spr),
    )
    .unwrap()
}

#[test]
fn within_a_baseline_the_count_goes_on_from_source_to_source() {
    let [with_counters, without] = profiles(Some(clock::backing()));
    let (mut rig, mut device) = (Rig::new(), Device::new(with_counters));
    for (index, value) in [(COUNTER, START), (0x186, 0x53_003c)] {
        device.write_msr(index, value, &mut rig.source).unwrap();
    }
    rig.run(MS, 1234);

    let (state, mut clock) = (device.state(&mut rig.source), clock());
    let mut device = Device::from_state(without, &state, &mut clock).unwrap();
    assert_eq!(device.read_msr(COUNTER, &mut clock), Ok(START + 1234));
    let mut count = START + 1234;
    while count == START + 1234 {
        clock.entering(Instant::now(), false).unwrap();
        clock.exited(Instant::now());
        count = device.read_msr(COUNTER, &mut clock).unwrap();
    }

    let (state, mut rig) = (device.state(&mut clock), Rig::new());
    let mut device = Device::from_state(profiles(None)[0], &state, &mut rig.source).unwrap();
    let left = (1 << 48) - count;
    assert_eq!(rig.run(MS, left - 1), 0);
    assert_eq!(device.read_msr(COUNTER, &mut rig.source), Ok((1 << 48) - 1));
    assert_eq!(
        rig.run(MS, 1),
        1,
        "the new host overflows just when the guest does"
    );
}

#[test]
fn without_a_baseline_the_clock_names_a_feature_that_it_lacks() {
    let [with_counters, without] = profiles(None);
    let state = Device::new(with_counters).state(&mut Rig::new().source);
    let refusal = Device::from_state(without, &state, &mut clock()).unwrap_err();
    assert_eq!(refusal, StateError::LostFeature("instructions".into()));
}
