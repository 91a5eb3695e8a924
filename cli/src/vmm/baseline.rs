// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `--baseline`: what every host of a pool can back, from the output of `probe --json` on each.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use vm_pmu::{Counters, Features};

use crate::input;

/// The most that a guest may be offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Baseline {
    pub features: Features,
    pub general_counters: u8,
}

/// Names stay text, as a later release's report may have new ones.
#[derive(Deserialize)]
struct Report {
    model: Option<String>,
    /// The default source.
    counters: String,
    sources: Vec<Source>,
}

#[derive(Deserialize)]
struct Source {
    name: String,
    error: Option<String>,
    general_counters: u8,
    features: Vec<String>,
}

impl Report {
    fn read(path: &Path, timeout: Option<Duration>) -> Result<Self> {
        serde_json::from_str(&input::read_json(path, timeout)?)
            .context("it is not the output of `vm-pmu probe --json`")
    }

    /// What the host offers with `counters`, or else with its default source.
    fn offer(&self, counters: Option<Counters>) -> Result<Baseline> {
        let name = counters.map_or(self.counters.clone(), |counters| counters.to_string());
        let source = self.sources.iter().find(|source| source.name == name);
        let source = source.with_context(|| format!("that host has no {name} source"))?;
        if let Some(error) = &source.error {
            bail!("on that host, {error}");
        }
        let known = source.features.iter().filter_map(|name| name.parse().ok());
        Ok(Baseline {
            features: known.collect(),
            general_counters: source.general_counters,
        })
    }
}

impl Baseline {
    /// The intersection of the reports in `files`, if there are any.
    pub fn of_pool(
        files: &[PathBuf],
        counters: Option<Counters>,
        timeout: Option<Duration>,
    ) -> Result<Option<Self>> {
        let (mut pool, mut first_model) = (None, None);
        for file in files {
            let mut offer = || {
                let report = Report::read(file, timeout)?;
                let model = report.model.as_deref().unwrap_or("no model");
                let first = first_model.get_or_insert_with(|| model.to_owned());
                ensure!(
                    first == model,
                    "it reports {model} and {} reports {first}, but a guest cannot change its \
                     model: give each probe the same --model",
                    files[0].display()
                );
                report.offer(counters)
            };
            let host = offer().with_context(|| format!("cannot use {}", file.display()))?;
            let common = pool.get_or_insert(host);
            common.features = common.features.intersection(host.features);
            common.general_counters = common.general_counters.min(host.general_counters);
        }
        Ok(pool)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use vm_pmu::Feature;

    use super::*;

    fn report(model: &str, general_counters: u8, features: &[&str]) -> String {
        let sources = json!([
            {"name": "exact", "error": "it is broken", "general_counters": 0, "features": []},
            {"name": "clock", "general_counters": general_counters, "features": features},
        ]);
        json!({"model": model, "counters": "clock", "sources": sources}).to_string()
    }

    fn pool(texts: &[String], counters: Option<Counters>) -> Result<Option<Baseline>, String> {
        let dir = tempfile::tempdir().unwrap();
        let write = |(index, text)| {
            let file = dir.path().join(format!("host{index}"));
            std::fs::write(&file, text).unwrap();
            file
        };
        let files = Vec::from_iter(texts.iter().enumerate().map(write));
        Baseline::of_pool(&files, counters, None).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_pool_has_what_all_its_hosts_have() {
        let reports = [
            report(
                "spr",
                6,
                &["cycles", "lbr", "precise", "of-a-later-release"],
            ),
            format!(
                "\u{feff}{}\r\n",
                report("spr", 8, &["precise", "cycles", "topdown"])
            ),
        ];
        let expected = Baseline {
            features: Features::from_iter([Feature::Cycles, Feature::Precise]),
            general_counters: 6,
        };
        assert_eq!(pool(&reports, None), Ok(Some(expected)));
        assert_eq!(pool(&[], None), Ok(None));
    }

    #[test]
    fn a_refusal_names_the_file_and_the_cause() {
        let spr = || report("spr", 8, &[]);
        for (second, counters, cause) in [
            ("host: kvm".into(), None, "host1: it is not the output of"),
            (String::new(), None, "host1: it is not the output of"),
            (report("zen4", 6, &[]), None, "host1: it reports zen4"),
            (spr(), Some(Counters::Exact), "host0: on that host, it is"),
        ] {
            let error = pool(&[spr(), second], counters).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert!(Baseline::of_pool(&["/dev/zero".into()], None, None).is_err());
    }
}
