// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The host's ways to sample, and the event that each needs for a guest's overflow.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};

use perf_event_open_sys::bindings::*;

use super::ibs::Errata;
use crate::spec::event::{BranchClass, Event, EventKind, Selector};
use crate::spec::ibs::IbsOpCtl;
use crate::spec::identity::Identity;

const PMUS: &str = "/sys/bus/event_source/devices";

// Periods outlast the way into the guest, on which a host's event counts too.
const CYCLES_PERIOD: u64 = 65_521;
/// IBS takes multiples of 16.
const IBS_PERIOD: u64 = 16 * 4093;
const COMMON_PERIOD: u64 = 10_007;
const RARE_PERIOD: u64 = 101;
/// The lowest latency threshold that PEBS takes.
const LOWEST_THRESHOLD: u64 = 3;

/// A part of the host's PMU that writes records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HostSampler {
    Ibs,
    Pebs,
    /// The branch stack of an event that is not precise.
    Lbr,
}

impl HostSampler {
    pub(crate) const ALL: [Self; 3] = [Self::Ibs, Self::Pebs, Self::Lbr];
}

impl fmt::Display for HostSampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ibs => "IBS",
            Self::Pebs => "PEBS",
            Self::Lbr => "LBR",
        })
    }
}

/// All that tells one sampling event of the host's from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EventSpec {
    pub(crate) sampler: HostSampler,
    pub(super) pmu: u32,
    pub(super) config: u64,
    pub(super) period: u64,
    /// The least latency of a sampled load.
    pub(super) threshold: u64,
    /// The raw event that has to lead this one's group.
    pub(super) leader: Option<u64>,
    pub(crate) registers: bool,
    pub(crate) branches: bool,
}

/// What the host's kernel says of its samplers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HostSamplers {
    pub(super) errata: Errata,
    /// Whether the guest's event codes mean the same to the host.
    pub(crate) native: bool,
    /// The type of the `ibs_op` PMU.
    ibs: Option<u32>,
    // Raw encodings.
    loads: Option<u64>,
    loads_leader: Option<u64>,
    stores: Option<u64>,
    /// The process whose own code is sampled in place of this thread's guest.
    #[cfg(test)]
    pub(super) stand_in: Option<libc::pid_t>,
}

/// The raw encoding of an event such as `event=0xcd,umask=0x1,ldlat=3`.
fn encoding(terms: &str) -> Option<u64> {
    let term = |name| {
        let digits = terms.trim().split(',').find_map(|t| t.strip_prefix(name))?;
        u64::from_str_radix(digits, 16).ok()
    };
    Some(term("event=0x")? | term("umask=0x")? << 8)
}

impl HostSamplers {
    pub(crate) fn find(host: Identity) -> Self {
        // Reading a whole file would add `lseek` to the embedder's seccomp filter.
        let read = |path: &str| {
            io::read_to_string(File::open(format!("{PMUS}/{path}")).ok()?.take(64)).ok()
        };
        let event = |name| encoding(&read(&format!("cpu/events/{name}"))?);
        Self {
            errata: Errata::of(host.family, host.model),
            native: false,
            ibs: read("ibs_op/type").and_then(|text| text.trim().parse().ok()),
            loads: event("mem-loads"),
            loads_leader: event("mem-loads-aux"),
            stores: event("mem-stores"),
            #[cfg(test)]
            stand_in: None,
        }
    }

    /// The host event whose records could answer an overflow of `event`.
    pub(crate) fn spec_for(&self, sampler: HostSampler, event: &Event) -> Option<EventSpec> {
        use EventKind::*;
        let spec = |pmu, config, period| EventSpec {
            sampler,
            pmu,
            config,
            period,
            threshold: 0,
            leader: None,
            registers: false,
            branches: sampler == HostSampler::Lbr,
        };
        let generic = |config: u32, period| spec(PERF_TYPE_HARDWARE, config.into(), period);
        let Selector { code, umask, .. } = event.selector;
        let plain = event.selector
            == Selector {
                code,
                umask,
                ..Selector::default()
            };
        Some(match (sampler, event.kind) {
            (HostSampler::Lbr, _) | (HostSampler::Pebs, Cycles | RefCycles) => {
                generic(PERF_COUNT_HW_CPU_CYCLES, CYCLES_PERIOD)
            }
            (HostSampler::Ibs, Cycles | RefCycles) => spec(self.ibs?, 0, IBS_PERIOD),
            (HostSampler::Ibs, IbsOp { counts_cycles }) if counts_cycles => {
                spec(self.ibs?, 0, IBS_PERIOD)
            }
            (HostSampler::Ibs, IbsOp { .. } | Loads | LoadLatency | Stores | StoreSampling) => {
                let config = IbsOpCtl::new().with_count_ops(true);
                spec(self.ibs?, config.into(), IBS_PERIOD)
            }
            (HostSampler::Pebs, Instructions) => generic(PERF_COUNT_HW_INSTRUCTIONS, CYCLES_PERIOD),
            (HostSampler::Pebs, Branches(BranchClass::All)) => {
                generic(PERF_COUNT_HW_BRANCH_INSTRUCTIONS, COMMON_PERIOD)
            }
            (HostSampler::Pebs, BranchMisses) => generic(PERF_COUNT_HW_BRANCH_MISSES, RARE_PERIOD),
            (HostSampler::Pebs, Stores | StoreSampling) => {
                spec(PERF_TYPE_RAW, self.stores?, COMMON_PERIOD)
            }
            (HostSampler::Pebs, Loads | LoadLatency) => {
                let threshold = event.selector.extra.filter(|_| event.kind == LoadLatency);
                let threshold = threshold.unwrap_or(0);
                EventSpec {
                    threshold: threshold.clamp(LOWEST_THRESHOLD, u16::MAX.into()),
                    leader: self.loads_leader,
                    ..spec(PERF_TYPE_RAW, self.loads?, RARE_PERIOD)
                }
            }
            // Such an event overflows only if the policy has let the host count it.
            (HostSampler::Pebs, Other | Branches(_)) if self.native && plain => spec(
                PERF_TYPE_RAW,
                u64::from(umask) << 8 | u64::from(code),
                RARE_PERIOD,
            ),
            _ => return None,
        })
    }
}

#[cfg(test)]
impl HostSamplers {
    pub(super) fn with_software_ibs() -> Self {
        Self {
            ibs: Some(perf_event_open_sys::bindings::PERF_TYPE_SOFTWARE),
            ..Self::default()
        }
    }

    /// Those of a host that has every sampler.
    pub(super) fn of_any_host() -> Self {
        Self {
            errata: Errata::default(),
            native: true,
            ibs: Some(11),
            loads: encoding("event=0xcd,umask=0x1,ldlat=3\n"),
            loads_leader: encoding("event=0x03,umask=0x82\n"),
            stores: encoding("event=0xcd,umask=0x2\n"),
            stand_in: None,
        }
    }
}
