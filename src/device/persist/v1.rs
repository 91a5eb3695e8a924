// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Version 1 of the saved state.
//!
//! The names, types and order of these fields are the format, so none may ever change. When a live
//! struct changes, only its conversions do.

use crate::device::{counters, metrics};

pub(super) const VERSION: u32 = 1;

/// All that the guest can observe of one vCPU's device. It holds no total of any source.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct DeviceState {
    pub(in crate::device) version: u32,
    /// The PMU's generation.
    pub(in crate::device) model: String,
    /// By name, so that a later version's feature is refused by name.
    pub(in crate::device) features: Vec<String>,
    pub(in crate::device) general_counters: u8,
    /// The control registers, by MSR index. An extra MSR that is not listed faults.
    pub(in crate::device) controls: Vec<(u32, u64)>,
    /// Eight general counters, four fixed ones and IBS's.
    pub(in crate::device) counters: Vec<Progress>,
    /// The bits of the global status that belong to no counter.
    pub(in crate::device) status_flags: u64,
    /// The ring of branch records, whose length is the depth. Each has its FROM, TO and INFO MSRs.
    pub(in crate::device) branches: Vec<[u64; 3]>,
    pub(in crate::device) youngest_branch: u8,
    pub(in crate::device) topdown: Shares,
    pub(in crate::device) pmi_pending: bool,
    pub(in crate::device) ibs_pending: bool,
}

/// A saved [`counters::Progress`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(in crate::device) struct Progress {
    pub(in crate::device) value: u64,
    pub(in crate::device) remaining: u64,
    pub(in crate::device) period: u64,
    pub(in crate::device) since_branch: u64,
    pub(in crate::device) due: Option<Due>,
    pub(in crate::device) overflowed: bool,
    pub(in crate::device) unannounced: bool,
}

/// A saved [`counters::Due`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(in crate::device) struct Due {
    pub(in crate::device) overrun: u64,
    pub(in crate::device) precise: bool,
}

/// A saved [`metrics::Shares`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(in crate::device) struct Shares {
    pub(in crate::device) written: u64,
    pub(in crate::device) written_slots: u64,
    pub(in crate::device) slots: u64,
    pub(in crate::device) categories: [u64; 8],
}

impl From<counters::Progress> for Progress {
    fn from(live: counters::Progress) -> Self {
        Self {
            value: live.value,
            remaining: live.remaining,
            period: live.period,
            since_branch: live.since_branch,
            due: live.due.map(Into::into),
            overflowed: live.overflowed,
            unannounced: live.unannounced,
        }
    }
}

impl From<Progress> for counters::Progress {
    fn from(saved: Progress) -> Self {
        Self {
            value: saved.value,
            remaining: saved.remaining,
            period: saved.period,
            since_branch: saved.since_branch,
            due: saved.due.map(Into::into),
            overflowed: saved.overflowed,
            unannounced: saved.unannounced,
        }
    }
}

impl From<counters::Due> for Due {
    fn from(live: counters::Due) -> Self {
        Self {
            overrun: live.overrun,
            precise: live.precise,
        }
    }
}

impl From<Due> for counters::Due {
    fn from(saved: Due) -> Self {
        Self {
            overrun: saved.overrun,
            precise: saved.precise,
        }
    }
}

impl From<metrics::Shares> for Shares {
    fn from(live: metrics::Shares) -> Self {
        Self {
            written: live.written,
            written_slots: live.written_slots,
            slots: live.slots,
            categories: live.categories,
        }
    }
}

impl From<Shares> for metrics::Shares {
    fn from(saved: Shares) -> Self {
        Self {
            written: saved.written,
            written_slots: saved.written_slots,
            slots: saved.slots,
            categories: saved.categories,
        }
    }
}
