// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A hostile guest, and hostile saved state, from fixed seeds.

use fastrand::Rng;

use super::super::counters::Due;
use super::super::registers::Register;
use super::*;
use crate::guest::Physical;

const SEEDS: u64 = 12;
const STEPS: usize = 1500;

/// A value that is likely to be an edge case, an address or a working setting.
fn value(rng: &mut Rng) -> u64 {
    let event = [0x3c, 0xc0, 0x76, 0x01cd, 0x02cd, 0x05d0, 0x0100][rng.usize(..7)];
    match rng.u8(..9) {
        0 => rng.u64(..),
        1 => rng.u64(..40),
        2 => 1 << rng.u32(..64),
        3 => u64::MAX >> rng.u32(..64),
        4 => WRAP - rng.u64(1..200),
        5 => DS,
        6 => BUFFER + rng.u64(..BUFFER_LEN + 64),
        _ => ON | event | rng.u64(..) & (INT | ADAPTIVE | 1 << 35),
    }
}

fn random_branch(rng: &mut Rng) -> Branch {
    use BranchKind::{Conditional, DirectCall, Far, Return};
    Branch {
        from: value(rng),
        to: value(rng),
        kind: rng
            .choice([Conditional, DirectCall, Return, Far])
            .filter(|_| rng.bool()),
        counts: rng.bool().then(|| rng.u32(..).to_le_bytes()),
        ..Branch::default()
    }
}

fn random_sample(rng: &mut Rng) -> Option<Sample> {
    let access = MemoryAccess {
        cache_latency: rng.bool().then(|| value(rng) as u32),
        ..MemoryAccess::default()
    };
    let branches = rng
        .bool()
        .then(|| (0..rng.u8(..40)).map(|_| random_branch(rng)).collect());
    (rng.u8(..4) != 0).then(|| Sample {
        branches,
        ..memory_sample(access)
    })
}

struct Guest {
    rig: Rig,
    rng: Rng,
    /// The registers, with one in eight of the many branch records.
    indices: Vec<u32>,
}

impl Guest {
    fn new(identity: Identity, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let missing: Vec<_> = Feature::ALL
            .iter()
            .copied()
            .filter(|_| rng.u8(..8) == 0)
            .collect();
        let rig = Rig::with(profile(identity, &missing));
        rig.poke(
            DS + 0x20,
            &[BUFFER, BUFFER, BUFFER + BUFFER_LEN, BUFFER + 0x200],
        );
        let all = rig
            .device
            .profile
            .msr_ranges()
            .into_iter()
            .flatten()
            .chain([0x850]);
        let indices = all.filter(|&index| match rig.device.register(index) {
            Some(Register::Branch(..) | Register::RingEntry(..)) => rng.u8(..8) == 0,
            register => register.is_some(),
        });
        Self {
            indices: indices.collect(),
            rig,
            rng,
        }
    }

    /// Does one thing, and returns all that the guest learns from it.
    fn step(&mut self) -> (Option<u64>, Option<Pmi>) {
        let Self { rig, rng, indices } = self;
        let index = indices[rng.usize(..indices.len())];
        let mut answer = None;
        match rng.u8(..20) {
            0..=7 => {
                let value = match rig.device.register(index) {
                    Some(Register::Control(_, writable)) if rng.bool() => {
                        (rng.u64(..) | rng.u64(..)) & writable
                    }
                    _ => value(rng),
                };
                answer = Some(rig.faults(index, value).into());
            }
            8 => answer = Some(rig.faults(value(rng) as u32, value(rng)).into()),
            9 | 10 => answer = rig.try_read(index).ok(),
            11 => answer = rig.rdpmc(rng.u32(..9) | rng.u32(..8) << 29),
            12 => rig.run(value(rng) % (2 * WRAP)),
            13 | 14 => rig.serve(rng.u64(..300), random_sample(rng).as_ref()),
            15 => {
                let counters = CounterId::all().filter(|_| rng.bool()).collect();
                rig.device.overflow(
                    counters,
                    random_sample(rng).as_ref(),
                    &rig.vcpu,
                    &mut rig.source,
                );
            }
            16 | 17 => rig.record(random_branch(rng)),
            // These may fault, once the page tables are damaged.
            18 => {
                _ = rig
                    .vcpu
                    .linear()
                    .write(DS + rng.u64(4..44) * 8, &value(rng).to_le_bytes())
            }
            _ => match rng.u8(..100) {
                0 => rig.device.reset(&mut rig.source),
                1..=5 => rig.device.break_branches(),
                6..=30 => answer = Some(rig.faults(DS_AREA, DS).into()),
                _ => Physical::write(
                    &rig.vcpu.memory,
                    rng.u64(0x200..0x1400) * 8,
                    &value(rng).to_le_bytes(),
                )
                .unwrap(),
            },
        }
        // Where a wrap is noticed decides what is due, so twins must look equally often.
        let due = rig.due();
        for id in CounterId::all() {
            let program = rig.device.describe(id).map(|overflow| overflow.program);
            assert_eq!(program, rig.source.programs[id.index()]);
            assert_eq!(
                rig.distance(id).is_some(),
                rig.device.running().contains(id)
            );
            assert_eq!(rig.distance(id) == Some(0), due.contains(id));
        }
        (answer, rig.device.take_pmi())
    }
}

#[test]
fn a_guest_cannot_upset_the_device_or_tell_that_it_migrates() {
    for identity in identities() {
        let mut samples = 0;
        for seed in 0..SEEDS {
            let (mut staying, mut moving) =
                (Guest::new(identity, seed), Guest::new(identity, seed));
            for step in 0..STEPS {
                assert_eq!(
                    staying.step(),
                    moving.step(),
                    "{identity:?}, seed {seed}, step {step}"
                );
                if step % 50 == 0 {
                    moving.rig.migrate();
                }
            }
            samples += staying.rig.tally().0;
            let [stayed, moved] =
                [staying.rig, moving.rig].map(|mut rig| rig.device.state(&mut rig.source));
            assert_eq!(stayed, moved);
        }
        assert!(samples > 20, "{identity:?} had {samples} samples");
    }
}

fn damage(state: &mut DeviceState, rng: &mut Rng) {
    let control = rng.usize(..state.controls.len());
    let counter = &mut state.counters[rng.usize(..CounterId::COUNT)];
    match rng.u8(..9) {
        0 => state.controls[control].1 = value(rng),
        1 => state.controls[control].0 += rng.u32(..4),
        2 => counter.value = value(rng),
        3 => counter.remaining = value(rng),
        4 => counter.period = value(rng),
        5 => {
            counter.due = Some(Due {
                overrun: value(rng),
                precise: rng.bool(),
            })
        }
        6 => state.status_flags = value(rng),
        7 => state.branches.resize(rng.usize(..40), [1; 3]),
        _ => state.general_counters = rng.u8(..10),
    }
}

#[test]
fn damaged_state_is_refused_or_harmless() {
    for (seed, identity) in (0..).zip(identities()) {
        let mut guest = Guest::new(identity, seed);
        let mut restored = 0;
        for _ in 0..200 {
            let rig = &mut guest.rig;
            let mut state = rig.device.state(&mut rig.source);
            damage(&mut state, &mut guest.rng);
            let mut source = FakeSource::default();
            if let Ok(device) = Device::from_state(rig.device.profile, &state, &mut source) {
                (rig.device, rig.source) = (device, source);
                restored += 1;
            }
            for _ in 0..20 {
                guest.step();
            }
        }
        assert!((20..180).contains(&restored), "{identity:?}: {restored}");
    }
}
