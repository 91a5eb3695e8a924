// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A digest of the registers that a forecast knows, small enough to keep for every step.

use crate::sample::Registers;

/// The default knows no register, and so matches any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Fingerprint {
    known: u16,
    known_flags: u16,
    digest: u32,
}

impl Fingerprint {
    /// Of those of `general` whose bit is set in `known`, and the `known_flags` of `flags`.
    pub(super) fn new(general: &[u64; 16], known: u16, flags: u64, known_flags: u16) -> Self {
        let mut sum = flags & u64::from(known_flags);
        for (number, value) in general.iter().enumerate() {
            let value = value & u64::from(known >> number & 1).wrapping_neg();
            sum = (sum.rotate_left(23) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
        Self {
            known,
            known_flags,
            digest: (sum >> 32) as u32,
        }
    }

    pub(super) fn matches(self, registers: &Registers) -> bool {
        self == Self::new(
            &registers.general,
            self.known,
            registers.rflags,
            self.known_flags,
        )
    }
}
