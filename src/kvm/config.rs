// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The embedder's choices.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::counting::hardware::EventPolicy;
use crate::device::{Features, UnknownName};
use crate::spec::models::Model;

/// Where counts come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Counters {
    /// The host's own counters, while the guest runs.
    Hardware,
    /// The guest's CPU time, as cycles at the TSC's rate.
    Clock,
    /// The instructions, branches, loads and stores of ring 3, the same on every run and host. A
    /// cycle is an instruction. It is slow, unless the guest only counts and `Config::translator`
    /// is set.
    Exact,
}

impl Counters {
    /// Every source, the most preferred first.
    pub const ALL: &[Self] = &[Self::Hardware, Self::Clock, Self::Exact];
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Hardware => "hardware",
            Self::Clock => "clock",
            Self::Exact => "exact",
        })
    }
}

impl FromStr for Counters {
    type Err = UnknownName;

    fn from_str(name: &str) -> Result<Self, UnknownName> {
        UnknownName::choose("source of counts", name, Self::ALL)
    }
}

/// How to build a VM's PMU. Start from [`Config::default`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The PMU that the guest sees.
    ///
    /// Naming one also gives the guest that processor's vendor, family and model, from which the
    /// guest picks its speculation mitigations. `None` keeps the identity in the embedder's CPUID,
    /// and serves the PMU that Linux expects under it.
    pub model: Option<Model>,
    /// Where counts come from. `None` takes the best that the host has.
    pub counters: Option<Counters>,
    /// The events that the guest may count with [`Counters::Hardware`].
    pub events: EventPolicy,
    /// Take samples from the host's own records, where the probe has seen them come out right.
    ///
    /// They are what gives a guest cache levels, latencies and mispredictions.
    pub host_records: bool,
    /// A `perf.data` file of at most 256 MiB, whose samples the guest gets in place of its own.
    ///
    /// They come in time order, once. [`VmPmu::new`](crate::VmPmu::new) reads the whole file.
    pub replay: Option<PathBuf>,
    /// Let the guest open `mem-loads` and `mem-stores` although nothing measures cache levels.
    ///
    /// It is for testing PMU drivers. The addresses are true, but perf shows an L3 miss and a TLB
    /// hit for every one.
    pub force_mem_loads: bool,
    /// Offer at most these features, so that the guest can move to every host of a pool.
    pub baseline: Option<Features>,
    /// Offer at most this many general counters, for the same reason.
    pub max_counters: Option<u8>,
    /// The signal that takes a vCPU out of the guest. The library installs its handler, so nothing
    /// else in the process may use it. The default is `SIGRTMIN + 1`.
    ///
    /// The kernel sends `SIGIO` in its place once the user's limit on queued signals is reached. So
    /// the handler takes `SIGIO` too, unless the process already handles or ignores that.
    pub kick_signal: libc::c_int,
    /// Catch RDPMC even while the guest has no event open.
    ///
    /// That costs 40 exits a second on each vCPU, and delays the guest's own hardware breakpoints
    /// by up to 30 ms.
    pub hold_rdpmc_trap: bool,
    /// Let the tracer interpret ahead of the guest, which saves most of its exits.
    pub look_ahead: bool,
    /// After a PMU trap, run the guest's kernel on to the next one, which then needs no exit.
    ///
    /// Its stores go through the memory given to [`VmPmu::create_vcpu`](crate::VmPmu::create_vcpu).
    /// Like a device's, they show in that memory's dirty bitmap, and not in KVM's log.
    pub bursts: bool,
    /// Lets [`Counters::Exact`] count without single-stepping, in a copy of the guest's programs.
    #[cfg(feature = "translator")]
    pub translator: Option<crate::translate::TranslatorMemory>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            model: None,
            counters: None,
            events: EventPolicy::default(),
            host_records: true,
            replay: None,
            force_mem_loads: false,
            baseline: None,
            max_counters: None,
            kick_signal: libc::SIGRTMIN() + 1,
            hold_rdpmc_trap: false,
            look_ahead: true,
            bursts: true,
            #[cfg(feature = "translator")]
            translator: None,
        }
    }
}
