// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Feeds the reader of recordings, and the decoders behind it.

use super::channel::interpret;
use super::ibs::Errata;
use super::{Replay, Sampler};
use crate::source::perf::file::PerfData;

/// Reads `data` as a `perf.data` file, and returns the number of its samples.
pub fn recording(data: &[u8]) -> u64 {
    let Ok(replay) = Replay::parse(data.to_vec()) else {
        return 0;
    };
    let file = PerfData::parse(data.to_vec()).unwrap();
    let scanned = file.scan(|place, host| {
        assert_eq!(file.sample(place).unwrap().sample, host.sample);
        for sampler in Sampler::ALL {
            interpret(sampler, host.clone(), Errata::of(0x19, 1));
        }
    });
    scanned.unwrap();
    replay.samples as u64
}
