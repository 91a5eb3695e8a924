// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! State that earlier releases wrote. A new format adds a sample, and no sample ever changes.

use std::fs;

use super::VcpuState;
use crate::counting::Unbound;
use crate::device::{Backing, Device, Feature, Profile};
use crate::sample::{CounterId, CounterSet};
use crate::spec::models::Model;

fn sample(name: &str) -> Vec<u8> {
    fs::read(format!(
        "{}/src/kvm/state/{name}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

/// The sample is of Sapphire Rapids with a PMI pending, a record due and one branch recorded.
#[test]
fn version_1_restores_from_json_and_from_postcard() {
    let state: VcpuState = serde_json::from_slice(&sample("v1.json")).unwrap();
    assert_eq!(
        postcard::from_bytes(&sample("v1.postcard")),
        Ok(state.clone())
    );

    let backing = Backing {
        features: Feature::ALL.iter().copied().collect(),
        general_counters: 8,
    };
    let profile = Profile::new(Model::Spr.identity(), backing);
    let mut device = Device::from_state(profile, &state.device, &mut Unbound).unwrap();
    // The global status, counter 0, PEBS_ENABLE and the youngest branch's source.
    let values = [0x38e, 0xc1, 0x3f1, 0x1500].map(|index| device.read_msr(index, &mut Unbound));
    assert_eq!(values, [1, 95, 2, 0xb1].map(Ok));
    assert_eq!(device.due(), CounterSet::of(CounterId::general(1).unwrap()));
    assert!(device.take_pmi().is_some());
}
