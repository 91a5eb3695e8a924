// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! AMD Zen 5.

use super::zen4;
use crate::spec::generation::Generation;

pub(super) const PMU: Generation = Generation {
    name: "zen5",
    cpus: (0x1a, &[0x00..=0x2f, 0x40..=0x4f, 0x60..=0x7f]),
    imposed: (0x02, 1),
    ..zen4::PMU
};
