// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Processors that no model names.

use crate::spec::identity::{Identity, Vendor};
use crate::spec::models::Model;

pub(crate) const SKYLAKE: Identity = identity(Vendor::Intel, 6, 0x55);
pub(crate) const EMERALD_RAPIDS: Identity = identity(Vendor::Intel, 6, 0xcf);
pub(crate) const HASWELL: Identity = identity(Vendor::Intel, 6, 0x3f);
pub(crate) const ZEN_1: Identity = identity(Vendor::Amd, 0x17, 0x01);
pub(crate) const ZEN_2: Identity = identity(Vendor::Amd, 0x17, 0x31);
pub(crate) const ZEN_3: Identity = identity(Vendor::Amd, 0x19, 0x01);
pub(crate) const ZEN_5: Identity = identity(Vendor::Amd, 0x1a, 0x02);

pub(crate) const fn identity(vendor: Vendor, family: u32, model: u32) -> Identity {
    Identity {
        vendor,
        family,
        model,
        stepping: 1,
    }
}

pub(crate) fn identities() -> impl Iterator<Item = Identity> {
    let named = Model::ALL.iter().map(|model| model.identity());
    named.chain([SKYLAKE, EMERALD_RAPIDS, HASWELL, ZEN_1, ZEN_2, ZEN_3, ZEN_5])
}
