// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The options that configure the PMU.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use kvm_bindings::CpuId;
use serde::{Deserialize, Serialize};
use vm_pmu::{Config, Counters, EventPolicy, Host, Model};

/// The identity under which perf's plain commands ask for the least that no source measures.
const DEFAULT_MODEL: Model = Model::Srf;

/// How the library's messages name a setting, and the option that sets it here.
const OPTIONS: [(&str, &str); 3] = [
    ("Config::counters = ", "--counters "),
    ("Config::events = ", "--events "),
    ("Config::model", "--model"),
];

/// `message` of the library's, with the command's options in place of the settings.
pub fn in_terms_of_options(message: String) -> String {
    (OPTIONS.iter()).fold(message, |text, (setting, option)| {
        text.replace(setting, option)
    })
}

/// The processor that the guest sees: a model, or else the host's own.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Identity(Option<Model>);

impl FromStr for Identity {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        if name.trim().eq_ignore_ascii_case("host") {
            return Ok(Self(None));
        }
        let model = name.parse().map_err(|error| format!("{error}, host"))?;
        Ok(Self(Some(model)))
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.map_or("host", Model::name))
    }
}

/// The PMU's options. They reach the VMM as JSON when it runs in the emulated host.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
pub struct PmuOptions {
    #[arg(long, help = model_help())]
    pub model: Option<Identity>,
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
    /// Take an exit for each of the guest's accesses to its PMU
    #[arg(long)]
    pub no_bursts: bool,
    /// Under exact, follow the guest's programs, and never run a copy of them
    #[arg(long)]
    pub no_translator: bool,
    /// Give the guest the samples of this perf.data in place of its own: in time order, once
    #[arg(long, value_name = "FILE")]
    pub replay: Option<PathBuf>,
    /// Take no sample from the host's own records
    #[arg(long)]
    pub no_host_records: bool,
    /// Let perf mem run although nothing measures cache levels, so that it shows false ones
    #[arg(long)]
    pub force_mem_loads: bool,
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

    /// The library's configuration on `host`, whose KVM supports `cpuid`.
    pub fn config_on(&self, host: &Host, cpuid: &CpuId) -> Config {
        let mut config = self.config();
        if self.model.is_none() {
            let own = host.offer(cpuid, &config).ok();
            config.model = default_model(own.map(|offer| (offer.counters, offer.model)));
        }
        config
    }

    /// The part of it that does not depend on the host.
    pub fn config(&self) -> Config {
        let mut config = Config::default();
        config.model = self.model.and_then(|identity| identity.0);
        config.counters = self.counters;
        config.events = self.events.clone();
        config.look_ahead = !self.no_look_ahead;
        config.bursts = !self.no_bursts;
        config.replay = self.replay.clone();
        config.host_records = !self.no_host_records;
        config.force_mem_loads = self.force_mem_loads;
        config.hold_rdpmc_trap = self.hold_rdpmc_trap;
        config
    }
}

fn model_help() -> String {
    let names = Vec::from_iter(Model::ALL.iter().map(|model| model.name())).join(", ");
    format!(
        "The PMU and CPU identity that the guest sees: {names} or host [default: host, if that is \
         one of the Intel models and its counters are used; otherwise {DEFAULT_MODEL}]"
    )
}

/// The model to impose, given the source and the PMU that the host's `own` identity would get.
///
/// That identity is worth keeping only where it lets the guest count the host's own events, and
/// where a precise sample can carry a branch stack.
fn default_model(own: Option<(Counters, Option<Model>)>) -> Option<Model> {
    match own {
        Some((Counters::Hardware, Some(model))) if model.has_pebs() => None,
        _ => Some(DEFAULT_MODEL),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_intel_server_that_counts_keeps_its_identity() {
        let counting = |model| Some((Counters::Hardware, model));
        assert_eq!(default_model(counting(Some(Model::Spr))), None);
        // Skylake or Zen 2, Zen 5, a hybrid processor, and a host without a PMU.
        let clock = Some((Counters::Clock, Some(Model::Spr)));
        for own in [counting(None), counting(Some(Model::Zen5)), None, clock] {
            assert_eq!(default_model(own), Some(Model::Srf), "{own:?}");
        }
    }

    #[test]
    fn identities_print_as_they_are_typed() {
        for name in ["host", "zen5"] {
            assert_eq!(
                name.to_uppercase().parse::<Identity>().unwrap().to_string(),
                name
            );
        }
        assert!(
            "own"
                .parse::<Identity>()
                .unwrap_err()
                .ends_with("zen5, host")
        );
    }
}
