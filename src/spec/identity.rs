// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Which processor CPUID says that this is. Linux picks its PMU driver by it.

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

/// The families and models with two kinds of core, from Alder Lake to Nova Lake.
#[rustfmt::skip]
const HYBRID: [(u32, &[u32]); 2] = [
    (6, &[0x97, 0x9a, 0xaa, 0xac, 0xb5, 0xb7, 0xba, 0xbd, 0xbf, 0xc5, 0xc6, 0xcc, 0xd5, 0xe5]),
    (18, &[0x01, 0x03]),
];

impl Identity {
    /// Whether Linux expects two kinds of core here, each with a PMU of its own.
    pub(crate) fn is_hybrid(self) -> bool {
        let listed = |(family, models): &(u32, &[u32])| {
            *family == self.family && models.contains(&self.model)
        };
        self.vendor == Vendor::Intel && HYBRID.iter().any(listed)
    }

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
