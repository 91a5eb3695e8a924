// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The bytes that the first release wrote, for Sapphire Rapids with all its extra MSRs.

use serde::{Deserialize, Serialize};

use super::DeviceState;
use crate::VcpuState;
use crate::device::{Backing, Device, Feature, Profile};
use crate::spec::models::Model;
use crate::testing::source::FakeSource;

const JSON: &str = include_str!("../../kvm/state/v1.json");
const POSTCARD: &[u8] = include_bytes!("../../kvm/state/v1.postcard");
/// The two off-core response MSRs, the load latency threshold and the front end's selector.
const EXTRA_MSRS: [u32; 4] = [0x1a6, 0x1a7, 0x3f6, 0x3f7];

/// A [`VcpuState`], whose field is private.
#[derive(Serialize, Deserialize)]
struct Saved {
    device: DeviceState,
}

fn sample() -> DeviceState {
    serde_json::from_str::<Saved>(JSON).unwrap().device
}

fn profile() -> Profile {
    let backing = Backing {
        features: Feature::ALL.iter().copied().collect(),
        general_counters: 8,
    };
    Profile::new(Model::Spr.identity(), backing)
}

/// The state of a device that was restored from `state`, and which of its extra MSRs answer.
fn restored(profile: Profile, state: &DeviceState) -> (DeviceState, [bool; 4]) {
    let source = &mut FakeSource::default();
    let mut device = Device::from_state(profile, state, source).unwrap();
    let answers = EXTRA_MSRS.map(|index| device.read_msr(index, source).is_ok());
    (device.state(source), answers)
}

fn assert_is_the_sample(state: &impl Serialize) {
    assert_eq!(serde_json::to_string(state).unwrap(), JSON.trim_end());
    assert_eq!(postcard::to_stdvec(state).unwrap(), POSTCARD);
}

#[test]
fn version_1_is_written_byte_for_byte() {
    assert_is_the_sample(&serde_json::from_str::<VcpuState>(JSON).unwrap());
    assert_is_the_sample(&postcard::from_bytes::<VcpuState>(POSTCARD).unwrap());
    let (device, _) = restored(profile(), &sample());
    assert_is_the_sample(&Saved { device });
}

#[test]
fn a_guest_keeps_its_extra_msrs_on_a_host_that_refuses_them() {
    let mut state = sample();
    for (index, value) in &mut state.controls {
        if EXTRA_MSRS.contains(index) {
            *value = 3;
        }
    }
    let refusing = profile().refusing(|_| true);
    assert_eq!(restored(refusing, &state), (state, [true; 4]));
}

#[test]
fn a_guest_gains_no_extra_msr_on_a_host_that_has_them() {
    let mut device = Device::new(profile().refusing(|msr| msr.index != 0x3f6));
    let state = device.state(&mut FakeSource::default());
    let answers = [false, false, true, false];
    assert_eq!(restored(profile(), &state), (state, answers));
}
