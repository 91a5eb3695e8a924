// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A vector register, of which some bytes may be unknown.

pub(super) const YMM: usize = 32;

/// A YMM register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Vector {
    pub(super) bytes: [u8; YMM],
    /// A bit for each byte.
    pub(super) unknown: u32,
}

/// A bit for each of the first `len` bytes.
pub(super) fn first(len: usize) -> u32 {
    ((1u64 << len) - 1) as u32
}

impl Vector {
    pub(super) const UNKNOWN: Self = Self {
        bytes: [0; YMM],
        unknown: u32::MAX,
    };
    pub(super) const ZERO: Self = Self {
        bytes: [0; YMM],
        unknown: 0,
    };

    pub(super) fn get(&self, start: usize, len: usize) -> Option<u64> {
        let bytes = self.bytes[start..start + len].iter();
        (self.unknown >> start & first(len) == 0)
            .then(|| bytes.rfold(0, |value, byte| value << 8 | u64::from(*byte)))
    }

    pub(super) fn set(&mut self, start: usize, len: usize, value: Option<u64>) {
        for (index, byte) in self.bytes[start..start + len].iter_mut().enumerate() {
            *byte = (value.unwrap_or(0) >> (8 * index)) as u8;
        }
        self.unknown &= !(first(len) << start);
        self.unknown |= if value.is_none() {
            first(len) << start
        } else {
            0
        };
    }

    /// Clears all but the first `len` bytes.
    pub(super) fn truncate(mut self, len: usize) -> Self {
        self.bytes[len..].fill(0);
        self.unknown &= first(len);
        self
    }

    /// The low double, unless it is a NaN or a denormal, or infinite.
    pub(super) fn double(&self) -> Option<f64> {
        let value = f64::from_bits(self.get(0, 8)?);
        (value.is_normal() || value == 0.0).then_some(value)
    }
}
