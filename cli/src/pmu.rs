// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The options that configure the PMU.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vm_pmu::{Config, Counters, EventPolicy, Model};

use crate::host;

/// The PMU's options. They reach the VMM as JSON when it runs in the emulated host.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
pub struct PmuOptions {
    /// The PMU and CPU identity that the guest sees: icx, spr, gnr, srf or zen4 [default: the
    /// host's own; spr in the emulated host]
    #[arg(long)]
    pub model: Option<Model>,
    /// Where counts come from: hardware, clock or exact [default: the best that the host has]
    #[arg(long, value_name = "SOURCE")]
    pub counters: Option<Counters>,
    /// The events that the guest may count on the host's counters: default, all, or a list such as
    /// cycles,instructions or default,r01d1
    #[arg(long, value_name = "LIST", default_value_t)]
    pub events: EventPolicy,
    /// Trace the guest without interpreting ahead of it
    #[arg(long)]
    pub no_look_ahead: bool,
    /// Give the guest the samples of this perf.data in place of its own: in time order, once
    #[arg(long, value_name = "FILE")]
    pub replay: Option<PathBuf>,
    /// Take no sample from the host's own records
    #[arg(long)]
    pub no_host_records: bool,
    /// Catch RDPMC even while the guest has no event open
    #[arg(long)]
    pub hold_rdpmc_trap: bool,
}

impl PmuOptions {
    /// The input files that the options name. Each is copied into the emulated host, and its path
    /// here is replaced with the copy's.
    pub fn files_mut(&mut self) -> Vec<&mut PathBuf> {
        self.replay.iter_mut().collect()
    }

    /// The library's configuration, on the host where this process runs.
    pub fn config(&self) -> Config {
        let mut config = Config::default();
        config.model = self.model.or(host::is_emulated().then_some(Model::Spr));
        config.counters = self.counters;
        config.events = self.events.clone();
        config.look_ahead = !self.no_look_ahead;
        config.replay = self.replay.clone();
        config.host_records = !self.no_host_records;
        config.hold_rdpmc_trap = self.hold_rdpmc_trap;
        config
    }
}
