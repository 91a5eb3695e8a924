// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hardware breakpoints and watchpoints (Intel SDM, volume 3B, section 19.2).

use std::ops::Range;

/// The debug registers that hold an address.
pub(crate) const DEBUG_REGISTERS: usize = 4;

/// What each of those registers is set to, if it is enabled.
pub(crate) type Breakpoints = [Option<Breakpoint>; DEBUG_REGISTERS];

/// A debug register's address, and its R/W and LEN fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Breakpoint {
    pub(crate) address: u64,
    pub(crate) condition: u64,
}

impl Breakpoint {
    pub(crate) fn code(address: u64) -> Self {
        let condition = 0;
        Self { address, condition }
    }

    pub(crate) fn enabled(addresses: &[u64], dr7: u64, number: usize) -> Option<Self> {
        (dr7 >> (2 * number) & 3 != 0).then(|| Self {
            address: addresses[number],
            condition: dr7 >> (16 + 4 * number) & 0xf,
        })
    }

    /// The bytes at which a store fires it, or a load.
    pub(crate) fn watched(self, store: bool) -> Option<Range<u64>> {
        let len = [1, 2, 8, 4][self.condition as usize >> 2 & 3];
        let start = self.address & !(len - 1);
        (self.condition & 3 == 3 || store && self.condition & 3 == 1)
            .then_some(start..start.saturating_add(len))
    }
}
