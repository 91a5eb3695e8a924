// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vm-pmu probe`: what this host can back, and why not the rest.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};

use anyhow::Result;
use kvm_bindings::KVM_MAX_CPUID_ENTRIES;
use serde::Serialize;
use vm_pmu::{Counters, Feature, Features, Model, Offer};

use super::host::{Host, HostArgs};
use crate::assets::Assets;
use crate::emulated::Rerun;
use crate::host;
use crate::vmm::{Identity, PmuOptions};

#[derive(Debug, clap::Args)]
pub struct ProbeArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Report for this model [default: as for run]
    #[arg(long)]
    model: Option<Identity>,
    #[command(flatten)]
    host: HostArgs,
    #[command(flatten)]
    assets: Assets,
}

#[derive(Serialize)]
struct Report {
    emulated: bool,
    trap_cost_ns: u128,
    model: Option<Model>,
    /// The default source, and what it offers.
    counters: Counters,
    general_counters: u8,
    features: Features,
    sources: Vec<SourceReport>,
}

#[derive(Default, Serialize)]
struct SourceReport {
    name: String,
    /// Why the source is not available.
    error: Option<String>,
    general_counters: u8,
    features: Features,
    missing: BTreeMap<Feature, &'static str>,
    unhidden: Features,
    notes: Vec<String>,
}

impl SourceReport {
    fn new(counters: Counters, offer: Result<Offer, vm_pmu::Error>) -> Self {
        let name = counters.to_string();
        match offer {
            Ok(offer) => Self {
                name,
                error: None,
                general_counters: offer.general_counters,
                features: offer.features,
                missing: offer.missing.into_iter().collect(),
                unhidden: offer.unhidden,
                notes: offer.notes,
            },
            Err(error) => Self {
                name,
                error: Some(error.to_string()),
                ..Self::default()
            },
        }
    }
}

/// Prints the report, and returns the exit status.
pub fn probe(args: &ProbeArgs) -> Result<u8> {
    if args.host.choose() == Host::Emulated {
        let mut words = vec!["probe"];
        words.extend(args.json.then_some("--json"));
        let model = args.model.map(|model| format!("--model={model}"));
        words.extend(model.as_deref());
        return Rerun::new(&args.assets)?.run(&words, None);
    }
    let report = examine(args.model)?;
    if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        write!(io::stdout(), "{report}")?;
    }
    Ok(0)
}

fn examine(model: Option<Identity>) -> Result<Report> {
    let kvm = host::open_kvm()?;
    let cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    let host = vm_pmu::Host::probe(&kvm)?;
    let offer = |counters| {
        let options = PmuOptions {
            model,
            counters,
            ..PmuOptions::default()
        };
        host.offer(&cpuid, &options.config_on(&host, &cpuid))
    };
    let default = offer(None)?;
    let source = |counters: &Counters| SourceReport::new(*counters, offer(Some(*counters)));
    Ok(Report {
        emulated: host::is_emulated(),
        trap_cost_ns: host.trap_cost().as_nanos(),
        model: default.model,
        counters: default.counters,
        general_counters: default.general_counters,
        features: default.features,
        sources: Counters::ALL.iter().map(source).collect(),
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = if self.emulated { "emulated" } else { "kvm" };
        let cost = self.trap_cost_ns as f64 / 1e3;
        writeln!(
            f,
            "host: {host}; RDPMC can be caught; a trap takes {cost:.1} µs"
        )?;
        let model = self
            .model
            .map_or("architectural counters", |model| model.name());
        writeln!(f, "model: {model}\ndefault source: {}", self.counters)?;
        for source in &self.sources {
            if let Some(error) = &source.error {
                writeln!(f, "\n{error}")?;
                continue;
            }
            writeln!(
                f,
                "\n{}, with {} general counters",
                source.name, source.general_counters
            )?;
            for feature in Feature::ALL {
                let fate = if source.unhidden.contains(*feature) {
                    "empty"
                } else {
                    "hidden"
                };
                match source.missing.get(feature) {
                    Some(reason) => writeln!(f, "  {feature:17} {fate}: {reason}")?,
                    None => writeln!(f, "  {feature:17} yes")?,
                }
            }
            for note in &source.notes {
                writeln!(f, "  note: {note}")?;
            }
        }
        Ok(())
    }
}
