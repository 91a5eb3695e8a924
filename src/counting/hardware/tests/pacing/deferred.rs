// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! An overflow that the rate limit defers, with the real sampler and device.

use super::*;
use crate::counting::{Driver, KickDriver};
use crate::device::{Device, Profile};
use crate::sampling::{RateLimiter, Sampler, Stop};
use crate::testing::vcpu::FakeVcpu;

#[test]
fn a_sample_waits_for_its_own_event_and_the_periods_between_are_dropped() {
    let (Rig { source, mut now }, spr) = (Rig::new(), Model::Spr.identity());
    let mut device = Device::new(Profile::new(spr, host(spr).backing(spr, &source.policy)));
    let limiter = RateLimiter::new(Duration::ZERO, Default::default());
    let mut driver = KickDriver::new(source, Sampler::new(None, limiter), false);
    let mut vcpu = FakeVcpu::new();
    vcpu.cpu.rip = 0x1000;
    // The guest writes to its PMU and runs up to a kick. Returns the samples, the drops and the
    // global status.
    let mut run = |writes: &[(u32, u64)], time, events| {
        for &(index, value) in writes {
            device.write_msr(index, value, driver.source()).unwrap();
        }
        driver.entering(now).unwrap();
        count(events);
        now += time;
        driver.exited(now);
        driver.stopped(Stop::Kick, now, &vcpu, &mut device);
        let tally = device.take_tally();
        let status = device.read_msr(0x38e, driver.source()).unwrap();
        (tally.samples, tally.dropped, status)
    };
    let period = |counter: u32, events: u64| (0x4c1 + counter, (1 << 48) - events);

    assert_eq!(
        run(&[period(0, 10), (0x186, 0x53_00c5)], MS, 10),
        (1, 0, 0b01)
    );
    // The next overflow falls in the pause, which a timer ends.
    assert_eq!(run(&[(0x390, 1), period(0, 10)], MS, 25), (0, 0, 0));
    // Then another counter kicks, and its handler clears every bit.
    assert_eq!(
        run(&[period(1, 4), (0x187, 0x53_00c4)], MS, 4),
        (1, 0, 0b10)
    );
    assert_eq!(run(&[(0x390, 3), (0x187, 0)], MS, 6), (1, 2, 0b01));
}
