// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! CPU identities, and the models that an embedder can name.

use std::fmt;

/// A CPU whose PMU a guest can be given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Model {
    /// Intel Ice Lake-SP.
    Icx,
    /// Intel Sapphire Rapids.
    Spr,
    /// Intel Granite Rapids.
    Gnr,
    /// Intel Sierra Forest.
    Srf,
    /// AMD Zen 4 (Genoa).
    Zen4,
}

impl Model {
    /// Every model.
    pub const ALL: &[Self] = &[Self::Icx, Self::Spr, Self::Gnr, Self::Srf, Self::Zen4];

    /// The short name, such as `spr`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Icx => "icx",
            Self::Spr => "spr",
            Self::Gnr => "gnr",
            Self::Srf => "srf",
            Self::Zen4 => "zen4",
        }
    }

    pub(crate) fn identity(self) -> Identity {
        let (vendor, family, model, stepping) = match self {
            Self::Icx => (Vendor::Intel, 6, 0x6a, 6),
            Self::Spr => (Vendor::Intel, 6, 0x8f, 8),
            Self::Gnr => (Vendor::Intel, 6, 0xad, 1),
            Self::Srf => (Vendor::Intel, 6, 0xaf, 3),
            Self::Zen4 => (Vendor::Amd, 0x19, 0x11, 1),
        };
        Identity {
            vendor,
            family,
            model,
            stepping,
        }
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Whose register map a PMU follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Vendor {
    Intel,
    Amd,
}

impl Vendor {
    /// EBX, ECX and EDX of CPUID leaf 0.
    pub(crate) fn signature(self) -> [u32; 3] {
        match self {
            Self::Intel => [*b"Genu", *b"ntel", *b"ineI"],
            Self::Amd => [*b"Auth", *b"cAMD", *b"enti"],
        }
        .map(u32::from_le_bytes)
    }
}

/// What CPUID says a CPU is. Family and model include their extended fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub(crate) vendor: Vendor,
    pub(crate) family: u32,
    pub(crate) model: u32,
    pub(crate) stepping: u32,
}

impl Identity {
    /// Decodes EAX of CPUID leaf 1.
    pub(crate) fn from_signature(vendor: Vendor, eax: u32) -> Self {
        let (mut family, mut model) = (eax >> 8 & 0xf, eax >> 4 & 0xf);
        if family == 0xf {
            family += eax >> 20 & 0xff;
        }
        if family >= 6 {
            model |= eax >> 12 & 0xf0;
        }
        Self {
            vendor,
            family,
            model,
            stepping: eax & 0xf,
        }
    }

    /// EAX of CPUID leaf 1.
    pub(crate) fn signature(self) -> u32 {
        let family = self.family.min(0xf);
        (self.family - family) << 20
            | (self.model & 0xf0) << 12
            | family << 8
            | (self.model & 0xf) << 4
            | self.stepping
    }
}
