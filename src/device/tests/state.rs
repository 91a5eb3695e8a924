// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Saving and restoring.

use super::*;

/// A device with an interrupt pending, a record due and a branch recorded.
fn busy_rig() -> Rig {
    let mut rig = Rig::with(profile(Model::Spr.identity(), &[Feature::Topdown]));
    rig.write(LBR_CTL, ALL_BRANCHES);
    rig.record(branch(0xb1, BranchKind::Return));
    rig.start_sampling(10);
    rig.start_buffer(BUFFER_LEN);
    rig.start_precise(1, ADAPTIVE | 0xc0, 100);
    rig.serve(10, None);
    rig.run(95);
    rig
}

fn busy_state() -> DeviceState {
    let mut rig = busy_rig();
    rig.device.state(&mut rig.source)
}

fn refusal(profile: Profile, state: &DeviceState) -> String {
    let mut source = FakeSource::default();
    let error = Device::from_state(profile, state, &mut source).unwrap_err();
    assert_eq!(source.calls, 0);
    error.to_string()
}

#[test]
fn work_under_way_continues_on_another_source() {
    let mut rig = busy_rig();
    rig.migrate();
    assert!(rig.device.take_pmi().is_some());
    assert_eq!(
        [STATUS, COUNTER, 0x1500].map(|index| rig.read(index)),
        [1, 95, 0xb1]
    );
    assert_eq!(rig.distance(general(1)), Some(0));
    rig.serve(2, Some(&sample(1)));
    assert_eq!((rig.drain().len(), rig.rdpmc(1)), (4, Some(WRAP - 93)));
}

#[test]
fn the_guest_keeps_its_features_on_a_better_host() {
    let mut rig = Rig::with(profile(EMERALD_RAPIDS, &[]));
    rig.device = Device::from_state(rig.device.profile, &busy_state(), &mut rig.source).unwrap();
    assert_eq!(rig.read(0x345), busy_rig().read(0x345));
}

#[test]
fn a_lesser_host_is_refused_with_the_reason() {
    let spr = Model::Spr.identity();
    let features = profile(spr, &[]).features();
    for (profile, reason) in [
        (
            profile(spr, &[Feature::CacheMisses]),
            "feature `cache-misses`",
        ),
        (
            profile(Model::Gnr.identity(), &[]),
            "model `spr`, but this VM has `gnr`",
        ),
        (
            Profile::new(
                spr,
                Backing {
                    features,
                    general_counters: 7,
                },
            ),
            "8 general counters, but only 7",
        ),
    ] {
        let message = refusal(profile, &busy_state());
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn corrupt_state_is_refused() {
    type Damage = fn(&mut DeviceState);
    let cases: [(Damage, &str); 13] = [
        (|s| s.version = 2, "version 2"),
        (|s| s.features.push("teleport".into()), "`teleport`"),
        (|s| s.features.retain(|name| name != "lbr"), "features"),
        (|s| s.general_counters = 0, "features"),
        (|s| s.controls.push((SELECT, 1 << 63)), "MSR 0x186"),
        (|s| s.controls.push((0x10, 0)), "MSR 0x10"),
        (|s| s.status_flags = 1, "status"),
        (|s| s.branches.truncate(9), "branch stack"),
        (|s| s.youngest_branch = 32, "branch stack"),
        (|s| s.ibs_pending = true, "interrupt"),
        (|s| s.counters.truncate(3), "counter"),
        (|s| s.counters[0].remaining = 0, "counter"),
        (|s| s.counters[12].overflowed = true, "counter"),
    ];
    for (damage, reason) in cases {
        let mut state = busy_state();
        damage(&mut state);
        let message = refusal(profile(Model::Spr.identity(), &[]), &state);
        assert!(message.contains(reason), "{message}");
    }
}

#[cfg(feature = "serde")]
#[test]
fn state_survives_json_and_a_compact_format() {
    let state = busy_state();
    let json = serde_json::to_string(&state).unwrap();
    assert_eq!(serde_json::from_str::<DeviceState>(&json).unwrap(), state);
    let bytes = postcard::to_stdvec(&state).unwrap();
    assert_eq!(postcard::from_bytes::<DeviceState>(&bytes).unwrap(), state);
}
