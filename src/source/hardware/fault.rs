// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The ways in which the host fails to count for the guest, and their cures.

use std::collections::BTreeSet;
use std::io;
use std::sync::Mutex;

use super::policy::RawEvent;
use crate::stats::Faults;

pub(super) const PERMISSION_CURE: &str =
    "set kernel.perf_event_paranoid to 1 or less, or give the VMM CAP_PERFMON";
pub(super) const MEDIATED_CURE: &str =
    "stop the VMs that use KVM's mediated vPMU, or load KVM with enable_mediated_pmu=0";

/// The most events that the log names, as the guest can make up thousands.
const MOST_NAMED: usize = 32;

/// Why a guest's counter misses events.
#[derive(Debug)]
pub(super) enum Fault {
    Refused(RawEvent),
    Untranslated(RawEvent),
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

/// Whether the log is yet to name `event`, and has room to.
fn is_news(event: RawEvent) -> bool {
    static NAMED: Mutex<BTreeSet<RawEvent>> = Mutex::new(BTreeSet::new());
    let Ok(mut named) = NAMED.lock() else {
        return false;
    };
    if named.len() == MOST_NAMED && !named.contains(&event) {
        warn_once!("more of the guest's events read zero; only the statistics will show them");
        return false;
    }
    named.insert(event)
}

impl Fault {
    /// Adds the fault to `faults`, and logs the first of its kind.
    pub(super) fn report(self, faults: &mut Faults) {
        *match self {
            Self::Refused(_) => &mut faults.refused,
            Self::Untranslated(_) => &mut faults.untranslated,
            Self::Denied => &mut faults.denied,
            Self::Mediated => &mut faults.mediated,
            Self::Lost => &mut faults.lost,
            Self::Throttled => &mut faults.throttled,
            Self::Crowded => &mut faults.crowded,
            Self::Rationed => &mut faults.rationed,
            Self::Failed(_) => &mut faults.failed,
        } += 1;
        self.log();
    }

    fn log(self) {
        match self {
            Self::Refused(event) | Self::Untranslated(event) if !is_news(event) => {}
            Self::Refused(event) => log::warn!(
                "the event policy refuses the guest's event {event}, so it reads zero: allow it \
                 with --events default,{event} (Config::events)"
            ),
            Self::Untranslated(event) => log::warn!(
                "this host has no equal of the guest's event {event}, so it reads zero: give the \
                 guest the host's own model"
            ),
            Self::Denied => warn_once!(
                "the host denies counting the guest's kernel, or all of the guest, so counts are \
                 low: {PERMISSION_CURE}"
            ),
            Self::Mediated => warn_once!(
                "the host has stopped opening events that count guests, so they read zero: \
                 {MEDIATED_CURE}"
            ),
            Self::Lost => warn_once!(
                "another user of the host's PMU has taken a counter, so counts are low: stop the \
                 host's pinned perf events, or set kernel.nmi_watchdog=0"
            ),
            Self::Throttled => warn_once!(
                "the host has throttled a counter, so counts are low: raise the host's \
                 kernel.perf_event_max_sample_rate, or sample less often"
            ),
            Self::Crowded => warn_once!(
                "the guest's events do not fit on the host's counters together, so some wait: \
                 count fewer at once, or lower Config::max_counters"
            ),
            Self::Rationed => warn_once!(
                "the guest changes its events faster than host events may be opened, so some \
                 wait: count fewer different events at once"
            ),
            Self::Failed(error) => warn_once!(
                "the host refuses an event of the guest's, so it reads zero: {error}; check the \
                 event's encoding, and the VMM's limit on open files"
            ),
        }
    }
}
