// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! IA32_PERF_METRICS: each top-down category's share of the slots in fixed counter 3.

use super::source::{Source, Topdown};

/// The slots behind the register.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Shares {
    /// The register as it was at the last write to it or to the counter: shares out of 255.
    pub(super) written: u64,
    /// The counter at that time, which is the weight of those shares.
    pub(super) written_slots: u64,
    /// The slots since then, in all and by category.
    pub(super) slots: u64,
    pub(super) categories: [u64; 8],
}

impl Shares {
    fn value(&self) -> u64 {
        let total = u128::from(self.written_slots) + u128::from(self.slots);
        let mut bytes = self.written.to_le_bytes();
        for (byte, slots) in bytes.iter_mut().zip(self.categories) {
            let weight =
                u128::from(*byte) * u128::from(self.written_slots) + 255 * u128::from(slots);
            if let Some(share) = (weight + total / 2).checked_div(total) {
                *byte = u8::try_from(share).unwrap_or(u8::MAX);
            }
        }
        u64::from_le_bytes(bytes)
    }
}

/// The register, and its accumulation.
#[derive(Debug, Default)]
pub(super) struct Metrics {
    pub(super) shares: Shares,
    /// While it accumulates, the source's totals that `shares` accounts for.
    anchor: Option<Topdown>,
}

impl Metrics {
    pub(super) fn start(&mut self, source: &mut dyn Source) {
        if self.anchor.is_none() {
            // A source that has nothing to tell yet has counted nothing yet.
            self.anchor = Some(source.topdown().unwrap_or_default());
        }
    }

    pub(super) fn stop(&mut self, source: &mut dyn Source) {
        self.sync(source);
        self.anchor = None;
    }

    pub(super) fn sync(&mut self, source: &mut dyn Source) {
        let Some(anchor) = &mut self.anchor else {
            return;
        };
        let Some(now) = source.topdown() else { return };
        let add = |sum: &mut u64, now: u64, before| {
            *sum = sum.saturating_add(now.saturating_sub(before));
        };
        add(&mut self.shares.slots, now.slots, anchor.slots);
        for (category, sum) in self.shares.categories.iter_mut().enumerate() {
            add(sum, now.metrics[category], anchor.metrics[category]);
        }
        *anchor = now;
    }

    pub(super) fn read(&mut self, source: &mut dyn Source) -> u64 {
        self.sync(source);
        self.shares.value()
    }

    /// Goes on from the shares in `value`, of `slots` slots. A context switch restores them so.
    pub(super) fn write(&mut self, value: u64, slots: u64, source: &mut dyn Source) {
        self.sync(source);
        self.shares = Shares {
            written: value,
            written_slots: slots,
            ..Shares::default()
        };
    }
}
