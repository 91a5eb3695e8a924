// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a guest reads although nothing measured it, because its format cannot say "unknown".

use std::fmt;

macro_rules! unmeasured {
    ($($name:ident: $message:literal,)*) => {
        /// Such a field or event. It prints as a warning.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Unmeasured {
            $($name,)*
        }

        const MESSAGES: &[(Unmeasured, &str)] = &[$((Unmeasured::$name, $message)),*];
    };
}

unmeasured! {
    Mispredictions: "nothing measures mispredictions or the cycles between branches, so perf shows \
        each branch as predicted, with 0 cycles and an IPC of 0; only the host's own LBR has them",
    DataAddress: "nothing measures the data address of some precise samples, so it reads zero",
    Registers: "nothing measures the general registers of some precise samples, so they read zero",
    Xmm: "nothing measures the XMM registers of some precise samples, so they read zero",
    Time: "nothing measures the time of some precise samples, so it reads zero",
    Levels: "nothing measures the cache level, TLB result or latency of some loads or stores, so \
        perf shows a miss, a TLB hit and 0; only the host's own IBS or PEBS has them",
    IbsLevels: "nothing measures the cache level, TLB result or latency of some IBS samples; if \
        perf is asked for them, it shows N/A, an L1 hit and 0",
    StoreSampling: "nothing measures cache levels, so mem-stores gives no samples; for data \
        addresses, use perf record -d -e L1-dcache-stores:P",
    Transactions: "nothing tells transactions from other code, so events with in_tx read zero",
    NestedGuests: "nothing tells the guest's own guests apart, so guest-only events read zero",
    L3Misses: "nothing measures L3 misses, so IBS with l3missonly gives no samples",
    CallStacks: "nothing measures the call history, so LBR call stacks are empty; \
        Config::counters = exact would measure it",
    InstructionFetches: "nothing measures instruction fetches, so ibs_fetch gives no samples",
}

impl fmt::Display for Unmeasured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(MESSAGES[*self as usize].1)
    }
}

/// A set of [`Unmeasured`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct UnmeasuredSet(u32);

impl UnmeasuredSet {
    pub(super) fn insert_if(&mut self, condition: bool, what: Unmeasured) {
        self.0 |= u32::from(condition) << what as u32;
    }

    pub(super) fn pop(&mut self) -> Option<Unmeasured> {
        let (what, _) = MESSAGES.get(self.0.trailing_zeros() as usize)?;
        self.0 &= self.0 - 1;
        Some(*what)
    }
}
