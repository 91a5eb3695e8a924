// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a PMU has done, and what it had to leave out.

use std::ops::AddAssign;
use std::sync::{Arc, Mutex, PoisonError};

/// Adds without overflowing, as a guest with a period of 1 chooses how fast some totals grow.
trait Total {
    fn add(&mut self, other: Self);
}

impl Total for u64 {
    fn add(&mut self, other: Self) {
        *self = self.saturating_add(other);
    }
}

macro_rules! totals {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl Total for $name {
            fn add(&mut self, other: Self) {
                *self += other;
            }
        }

        impl AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                $(Total::add(&mut self.$field, other.$field);)*
            }
        }
    };
}

totals! {
    /// The exits to userspace that a PMU has caused.
    Exits {
        /// Reads and writes of PMU MSRs.
        msr: u64,
        /// RDPMC instructions.
        rdpmc: u64,
        /// Breakpoints and debug exceptions, other than for RDPMC.
        debug: u64,
        /// Signals.
        kick: u64,
    }
}

totals! {
    /// The times that the host's counters have failed the guest. Each makes a count too low.
    Faults {
        /// The event policy refused an event.
        refused: u64,
        /// The host's processor had no equal of an event.
        untranslated: u64,
        /// The host denied counting the guest's kernel, or any of the guest.
        denied: u64,
        /// A VM with KVM's mediated vPMU kept an event from being opened.
        mediated: u64,
        /// Another user of the host's PMU had taken a counter.
        lost: u64,
        /// The host's kernel throttled a counter.
        throttled: u64,
        /// An event did not fit on the host's counters beside the guest's others.
        crowded: u64,
        /// An event had to wait, as the guest had opened too many too fast.
        rationed: u64,
        /// The host refused an event for another reason.
        failed: u64,
    }
}

totals! {
    /// Totals for one vCPU. Add them up with `+=`.
    Stats {
        /// Exits, by cause.
        exits: Exits,
        /// MSR accesses and RDPMCs that were served in the exit of an earlier one.
        traps_in_bursts: u64,
        /// Overflows that were served.
        samples: u64,
        /// Interrupts that were delivered.
        pmis: u64,
        /// Periods of a sampling counter for which the guest got no sample.
        dropped: u64,
        /// Periods for which it got a copy of the sample that ended a later one.
        repeated: u64,
        /// Samples that came from the host's records, or from a recording.
        records: u64,
        /// Records that the host's kernel lost.
        records_lost: u64,
        /// Records that were kept from the guest, as they may have been the host's own.
        records_withheld: u64,
        /// Instructions that the tracer followed.
        instructions_traced: u64,
        /// Instructions that ran in the translator's copies.
        instructions_in_copies: u64,
        /// Times that the tracer looked ahead, and sent the vCPU to the end of its forecast.
        forecasts: u64,
        /// Forecasts that the vCPU's registers or memory did not bear out.
        forecasts_rejected: u64,
        /// Times that the vCPU left the tracer's path. With `exact`, each loses counts.
        traces_lost: u64,
        /// Times that a breakpoint or watchpoint of the guest's had to give up its register.
        guest_breakpoints_displaced: u64,
        /// Breakpoints and watchpoints that the guest set some time before we learnt of them.
        guest_breakpoints_late: u64,
        /// Events that were opened on the host's counters.
        host_events: u64,
        /// What went wrong with the host's counters.
        faults: Faults,
    }
}

/// One vCPU's [`Stats`], for a thread that reports metrics. It may outlive the PMU.
#[derive(Clone, Debug, Default)]
pub struct StatsHandle(Arc<Mutex<Stats>>);

impl StatsHandle {
    /// The totals. While the vCPU runs, they are at most about 30 ms old.
    pub fn read(&self) -> Stats {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn publish(&self, stats: Stats) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = stats;
    }
}
