// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tells the host's log, once each, of fields that a guest reads although nothing measured them.

use std::sync::atomic::{AtomicU32, Ordering};

/// A field whose format has no way to say "unknown".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unmeasured {
    Misprediction,
    DataAddress,
    Registers,
    Xmm,
    Time,
    PebsLevel,
    IbsLevel,
    Tlb,
    L3Misses,
    CallStacks,
    InstructionFetches,
}

impl Unmeasured {
    fn consequence(self) -> &'static str {
        match self {
            Self::Misprediction => "mispredictions: the guest's perf shows branches as predicted",
            Self::DataAddress => "the data address of some precise samples: it reads zero",
            Self::Registers => "the general registers of some precise samples: they read zero",
            Self::Xmm => "the XMM registers of some precise samples: they read zero",
            Self::Time => "the time of some precise samples: it reads zero",
            Self::PebsLevel => "cache levels: the guest's perf shows them as misses",
            Self::IbsLevel => "cache levels: the guest's perf shows them as N/A",
            Self::Tlb => "TLB results: the guest's perf shows them as hits",
            Self::L3Misses => "L3 misses: the guest gets no IBS samples with l3missonly",
            Self::CallStacks => "the call history: the guest's LBR call stacks are empty",
            Self::InstructionFetches => "instruction fetches: the guest gets no ibs_fetch samples",
        }
    }

    pub(super) fn log(self) {
        static LOGGED: AtomicU32 = AtomicU32::new(0);
        let bit = 1 << self as u32;
        // The load keeps vCPUs from contending for the cache line at every branch.
        if LOGGED.load(Ordering::Relaxed) & bit == 0
            && LOGGED.fetch_or(bit, Ordering::Relaxed) & bit == 0
        {
            log::info!("nothing measures {}", self.consequence());
        }
    }

    /// `measured`, or else zero and a line in the log.
    pub(super) fn or_zero<T: Default>(self, measured: Option<T>) -> T {
        measured.unwrap_or_else(|| {
            self.log();
            T::default()
        })
    }
}
