// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The ways in which the host fails to count for the guest, and their cures.

use std::io;

use crate::spec::classify::EventName;
use crate::stats::Stats;
use crate::warnings::Warnings;

pub(super) const PERMISSION_CURE: &str =
    "set kernel.perf_event_paranoid to 1 or less, or give the VMM CAP_PERFMON";
pub(super) const MEDIATED_CURE: &str =
    "stop the VMs that use KVM's mediated vPMU, or load KVM with enable_mediated_pmu=0";

/// Why a guest's counter misses events.
#[derive(Debug)]
pub(super) enum Fault {
    Refused(EventName),
    Untranslated(EventName),
    /// The host has an equal, which failed the probe for this reason.
    Broken(EventName, &'static str),
    Denied,
    Mediated,
    Lost,
    Throttled,
    Crowded,
    Rationed,
    Failed(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EACCES | libc::EPERM) => Self::Denied,
            Some(libc::EOPNOTSUPP) => Self::Mediated,
            // Another user has the PMU to itself.
            Some(libc::EBUSY) => Self::Lost,
            _ => Self::Failed(error),
        }
    }
}

/// Where faults go: into the statistics, and the first of each kind into the log.
#[derive(Debug)]
pub(super) struct Reports {
    pub(super) stats: Stats,
    pub(super) warnings: Warnings,
}

impl Fault {
    pub(super) fn report(self, reports: &mut Reports) {
        let faults = &mut reports.stats.faults;
        *match self {
            Self::Refused(_) => &mut faults.refused,
            Self::Untranslated(_) | Self::Broken(..) => &mut faults.untranslated,
            Self::Denied => &mut faults.denied,
            Self::Mediated => &mut faults.mediated,
            Self::Lost => &mut faults.lost,
            Self::Throttled => &mut faults.throttled,
            Self::Crowded => &mut faults.crowded,
            Self::Rationed => &mut faults.rationed,
            Self::Failed(_) => &mut faults.failed,
        } += 1;
        self.log(&reports.warnings);
    }

    fn log(self, warnings: &Warnings) {
        match self {
            Self::Refused(event) => warnings.once_for(event.raw.0, format_args!(
                "{event} reads 0, as the event policy refuses it; Config::events = default,{} \
                 would allow it", event.raw
            )),
            Self::Untranslated(event) => warnings.once_for(event.raw.0, format_args!(
                "{event} reads 0, as this host has no equal of it; give the guest the host's own \
                 model"
            )),
            Self::Broken(event, why) => warnings.once_for(event.raw.0, format_args!(
                "{event} reads 0, as {why}; Config::counters = exact counts it without the host's \
                 PMU, if it is a kind of instruction"
            )),
            Self::Denied => warnings.once(format_args!(
                "the host denies counting the guest's kernel, or all of the guest, so counts are \
                 low: {PERMISSION_CURE}"
            )),
            Self::Mediated => warnings.once(format_args!(
                "the host has stopped opening events that count guests, so they read zero: \
                 {MEDIATED_CURE}"
            )),
            Self::Lost => warnings.once(
                "another user of the host's PMU has taken a counter, so counts are low: stop the \
                 host's pinned perf events, or set kernel.nmi_watchdog=0"
            ),
            Self::Throttled => warnings.once(
                "the host has throttled a counter, so counts are low: raise the host's \
                 kernel.perf_event_max_sample_rate, or sample less often"
            ),
            Self::Crowded => warnings.once(
                "the guest's events do not fit on the host's counters together, so some wait: \
                 count fewer at once, or lower Config::max_counters"
            ),
            Self::Rationed => warnings.once(
                "the guest changes its events faster than host events may be opened, so some \
                 wait: count fewer different events at once"
            ),
            Self::Failed(error) => warnings.once(format_args!(
                "the host refuses an event of the guest's, so it reads zero: {error}; check the \
                 event's encoding, and the VMM's limit on open files"
            )),
        }
    }
}
