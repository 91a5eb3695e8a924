// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the kernel's command line tells the test image.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use vm_pmu::Feature;

use super::skip::Skip;

const PREFIX: &str = "vm-pmu.";

/// The image's settings.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// Counts must be exact, a cycle is an instruction, ring 0 is not counted, and all is slow.
    pub exact: bool,
    /// What the PMU claims only because it cannot hide it.
    pub unbacked: Vec<Feature>,
    /// The cases that fail rather than skip.
    pub require: Vec<&'static str>,
    /// The cases to run, or none for all.
    pub cases: Vec<&'static str>,
    /// The figures that the host's own perf gives, by name.
    pub host: Vec<(String, u64)>,
    /// Also report through our own VMM's mailbox.
    pub mailbox: bool,
}

impl Settings {
    /// Takes our words from a kernel's command line. `case_name` looks up a case.
    pub fn parse(line: &str, case_name: fn(&str) -> Result<&'static str>) -> Result<Self> {
        let mut settings = Self::default();
        // Linux takes hyphens and underscores in a parameter's name for the same.
        for word in line.replace('_', "-").replace('"', "").split_whitespace() {
            let Some(word) = word.strip_prefix(PREFIX) else {
                continue;
            };
            let (name, value) = word.split_once('=').unwrap_or((word, ""));
            let list = value.split(',').filter(|item| !item.is_empty());
            match (name, value) {
                ("exact", "" | "1") => settings.exact = true,
                ("mailbox", "" | "1") => settings.mailbox = true,
                ("unbacked", _) => {
                    settings.unbacked = list.map(str::parse).collect::<Result<_, _>>()?;
                }
                ("require", _) => settings.require = list.map(case_name).collect::<Result<_>>()?,
                ("cases", _) => settings.cases = list.map(case_name).collect::<Result<_>>()?,
                ("host", _) => settings.host = list.map(figure).collect::<Result<_>>()?,
                _ => bail!("unknown parameter {PREFIX}{word}"),
            }
        }
        Ok(settings)
    }

    /// Skips the case if `feature` is listed as unbacked.
    pub fn backed(&self, feature: Feature) -> Result<()> {
        let skip = Skip(format!("{feature} is listed as unbacked"));
        ensure!(!self.unbacked.contains(&feature), skip);
        Ok(())
    }
}

/// Reads `NAME:NUMBER`.
fn figure(word: &str) -> Result<(String, u64)> {
    let figure = word.split_once(':');
    let figure = figure.and_then(|(name, value)| Some((name.into(), value.parse().ok()?)));
    figure.with_context(|| format!("`{word}` in {PREFIX}host is not NAME:NUMBER"))
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unbacked = Vec::from_iter(self.unbacked.iter().map(|feature| feature.name()));
        write!(f, "{PREFIX}unbacked={}", unbacked.join(","))?;
        for (name, list) in [("require", &self.require), ("cases", &self.cases)] {
            write!(f, " {PREFIX}{name}={}", list.join(","))?;
        }
        if !self.host.is_empty() {
            let figures = self
                .host
                .iter()
                .map(|(name, value)| format!("{name}:{value}"));
            write!(f, " {PREFIX}host={}", Vec::from_iter(figures).join(","))?;
        }
        for (name, set) in [("exact", self.exact), ("mailbox", self.mailbox)] {
            if set {
                write!(f, " {PREFIX}{name}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Settings> {
        Settings::parse(line, |name| {
            let mut known = ["cycles", "overflow", "fixed-0"].into_iter();
            let found = known.find(|known| *known == name);
            found.ok_or_else(|| anyhow::anyhow!("unknown case {name}"))
        })
    }

    #[test]
    fn settings_survive_the_command_line() {
        let full = Settings {
            exact: true,
            unbacked: Feature::ALL.into(),
            require: vec!["cycles", "overflow"],
            cases: vec!["fixed-0"],
            host: vec![("fe-bound".into(), 120), ("cycles".into(), 0)],
            mailbox: true,
        };
        for settings in [full, Settings::default()] {
            let line = format!("console=ttyS0 {settings} quiet\n");
            assert_eq!(parse(&line).unwrap(), settings);
        }
    }

    #[test]
    fn words_are_read_as_linux_reads_them() {
        let settings = parse("vm_pmu.exact=1 vm-pmu.unbacked=\"lbr_cycles\"").unwrap();
        assert!(settings.exact);
        assert_eq!(settings.unbacked, [Feature::LbrCycles]);
    }

    #[test]
    fn a_mistyped_word_is_named() {
        for word in ["typo", "unbacked=typo", "cases=typo", "exact=typo"] {
            let error = parse(&format!("vm-pmu.{word}")).unwrap_err();
            assert!(error.to_string().contains("typo"), "{error}");
        }
    }
}
