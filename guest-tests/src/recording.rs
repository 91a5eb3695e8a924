// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads a `perf.data` with the host's perf, which is far faster than the guest's.

use std::path::PathBuf;
use std::process::Command;

use crate::command::stdout_of;
use crate::{hex, vm_pmu_path};

/// `PERF_RECORD_MISC_EXACT_IP`
const MISC_EXACT_IP: u64 = 1 << 14;

/// Whether an address is in the upper half of the address space.
pub fn is_kernel(address: u64) -> bool {
    address >> 63 == 1
}

/// The percentage of the events that fall in a function, as `perf report` weighs them.
pub fn share(samples: &[Sample], symbol: &str) -> f64 {
    let events = |sample: &Sample| sample.period as f64;
    let inside = samples.iter().filter(|sample| sample.symbol == symbol);
    100.0 * inside.map(events).sum::<f64>() / samples.iter().map(events).sum::<f64>()
}

/// The fields that every sample has.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// The thread, or -1 for one that has been reaped.
    pub tid: i32,
    /// The events that the sample stands for.
    pub period: u64,
    /// The event, as perf names it.
    pub event: String,
    /// The sampled instruction.
    pub ip: u64,
    /// Its function, or `[unknown]`. The host has no symbols for the guest's kernel.
    pub symbol: String,
}

impl Sample {
    fn parse(line: &str) -> Self {
        let [tid, period, event, ip, symbol, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            panic!("not a sample: {line:?}");
        };
        Self {
            tid: tid.parse().unwrap(),
            period: period.parse().unwrap(),
            event: event.trim_end_matches(':').to_owned(),
            ip: hex(ip),
            symbol: symbol.to_owned(),
        }
    }
}

/// An entry of a branch stack.
#[derive(Clone, Debug, PartialEq)]
pub struct Branch {
    /// The branch instruction.
    pub from: u64,
    /// Its target.
    pub to: u64,
    /// `M` for mispredicted, `P` for predicted or `-`.
    pub prediction: char,
    /// The cycles since the previous entry, or zero.
    pub cycles: u16,
    /// perf's name for the type, such as `COND`. It is empty or `-` if none was saved.
    pub kind: String,
}

impl Branch {
    fn parse(text: &str) -> Self {
        let [from, to, prediction, _in_tx, _abort, cycles, kind, ..] =
            text.split('/').collect::<Vec<_>>()[..]
        else {
            panic!("not a branch: {text:?}");
        };
        Self {
            from: hex(from),
            to: hex(to),
            prediction: prediction.chars().next().unwrap(),
            cycles: cycles.parse().unwrap(),
            kind: kind.to_owned(),
        }
    }
}

/// A `perf.data` file. The methods that return one item per sample agree in their order.
pub struct Recording {
    path: PathBuf,
    debian: Option<&'static str>,
}

impl Recording {
    /// Wraps the file at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self::from_debian(path.into(), None)
    }

    /// The same, to be read by the perf of the suite that wrote it.
    pub fn from_debian(path: PathBuf, debian: Option<&'static str>) -> Self {
        Self { path, debian }
    }

    /// The output of a perf subcommand, such as `report` or `evlist`, for this file.
    #[track_caller]
    pub fn perf(&self, subcommand: &str, args: &[&str]) -> String {
        stdout_of(
            Command::new(vm_pmu_path())
                .envs(self.debian.map(|suite| ("VM_PMU_DEBIAN", suite)))
                .args(["perf", "--", subcommand, "-i"])
                .arg(&self.path)
                .args(args),
        )
    }

    /// One line per sample, with these fields of `perf script -F`.
    #[track_caller]
    pub fn fields(&self, fields: &str) -> Vec<String> {
        self.perf("script", &["--hide-call-graph", "-F", fields])
            .lines()
            .map(|line| line.trim().to_owned())
            .collect()
    }

    /// The samples, in time order.
    #[track_caller]
    pub fn samples(&self) -> Vec<Sample> {
        let lines = self.fields("tid,period,event,ip,sym");
        lines.iter().map(|line| Sample::parse(line)).collect()
    }

    /// Each sample's branch stack, youngest entry first.
    #[track_caller]
    pub fn branch_stacks(&self) -> Vec<Vec<Branch>> {
        self.fields("brstack")
            .iter()
            .map(|line| line.split_whitespace().map(Branch::parse).collect())
            .collect()
    }

    /// The function names in each sample's call chain, innermost first.
    #[track_caller]
    pub fn call_chains(&self) -> Vec<Vec<String>> {
        let symbol = |frame: &str| frame.split_whitespace().nth(1).map(str::to_owned);
        self.perf("script", &["-F", "ip,sym"])
            .split_terminator("\n\n")
            .map(|chain| chain.lines().filter_map(symbol).collect())
            .collect()
    }

    /// The number of records of a kind, such as `SAMPLE`, `THROTTLE` or `LOST`.
    #[track_caller]
    pub fn count_records(&self, kind: &str) -> usize {
        let label = format!("{kind} events:");
        self.perf("report", &["--stats"])
            .lines()
            .find_map(|line| line.trim().strip_prefix(&label))
            .map_or(0, |rest| {
                rest.split_whitespace().next().unwrap().parse().unwrap()
            })
    }

    /// The number of samples whose IP the guest's kernel took from a precise record.
    #[track_caller]
    pub fn count_exact_samples(&self) -> usize {
        self.perf("script", &["--dump-raw-trace"])
            .lines()
            .filter_map(|line| {
                line.split_once("PERF_RECORD_SAMPLE(IP, ")?
                    .1
                    .split_once(')')
            })
            .filter(|(misc, _)| hex(misc) & MISC_EXACT_IP != 0)
            .count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_a_sample() {
        let sample = Sample::parse("91 10000000 cycles:pp: 401a2f three_quarters");
        assert_eq!((sample.tid, sample.period), (91, 10_000_000));
        assert_eq!((&*sample.event, sample.ip), ("cycles:pp", 0x40_1a2f));
        assert_eq!(sample.symbol, "three_quarters");
    }

    #[test]
    fn parses_a_branch() {
        let branch = Branch::parse("0x401a2f/0xffffffff81000000/M/-/-/7/COND/-");
        assert_eq!((branch.from, is_kernel(branch.to)), (0x40_1a2f, true));
        assert_eq!((branch.prediction, branch.cycles), ('M', 7));
        assert_eq!(branch.kind, "COND");
    }
}
