// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! AMD Zen 3. Its branch sampling is hidden.

use super::zen2;
use crate::spec::generation::Generation;

pub(super) const PMU: Generation = Generation {
    name: "zen3",
    cpus: (0x19, &[0x00..=0x0f, 0x20..=0x5f]),
    ..zen2::PMU
};
