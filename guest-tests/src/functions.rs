// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Shares of functions in any program, stripped or not.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use crate::command::stdout_of;
use crate::{Recording, hex, is_kernel};

/// Where a file's functions start, as offsets in it. Even a stripped one lists them, for unwinding.
fn function_offsets(file: &str) -> Vec<u64> {
    let readelf = |option| stdout_of(Command::new("readelf").args(["-W", option, file]));
    let segments = readelf("--segments");
    let code = segments.lines().find(|line| line.contains(" R E "));
    let words = Vec::from_iter(code.unwrap().split_whitespace());
    let base = hex(words[2]) - hex(words[1]);
    let frames = readelf("--debug-dump=frames,no-follow-links");
    let start = |line: &str| Some(hex(line.split_once(" pc=")?.1.split_once("..")?.0) - base);
    let mut offsets = Vec::from_iter(frames.lines().filter_map(start));
    offsets.sort_unstable();
    offsets
}

impl Recording {
    /// Each sample's time, in seconds.
    #[track_caller]
    pub fn times(&self) -> Vec<f64> {
        let seconds = |line: &String| line.trim_end_matches(':').parse().unwrap();
        self.fields("time").iter().map(seconds).collect()
    }

    /// The percentage of ring 3's events in each function, which is named `FILE+OFFSET`.
    ///
    /// Tasks whose names start with one of `others` are left out. So is the first sample after each
    /// of `pauses`, which are sorted times.
    #[track_caller]
    pub fn function_shares(&self, others: &[&str], mut pauses: &[f64]) -> BTreeMap<String, f64> {
        let (mut files, mut periods) = (BTreeMap::new(), BTreeMap::<_, f64>::new());
        for (line, time) in self
            .fields("comm,period,ip,dso,dsoff")
            .iter()
            .zip(self.times())
        {
            let passed = pauses.partition_point(|pause| *pause <= time);
            pauses = &pauses[passed..];
            if passed > 0 || others.iter().any(|name| line.starts_with(name)) {
                continue;
            }
            let (fields, place) = line.split_once(" (").unwrap();
            let [.., period, ip] = Vec::from_iter(fields.split_whitespace())[..] else {
                panic!("not a sample: {line:?}");
            };
            let function = match place.trim_end_matches(')').rsplit_once('+') {
                _ if is_kernel(hex(ip)) => continue,
                Some((file, offset)) if Path::new(file).exists() => {
                    let starts = files.entry(file.to_owned());
                    let starts: &Vec<u64> = starts.or_insert_with(|| function_offsets(file));
                    let below = &starts[..starts.partition_point(|start| *start <= hex(offset))];
                    format!("{file}+{:#x}", below.last().unwrap_or(&0))
                }
                _ => "elsewhere".into(),
            };
            *periods.entry(function).or_default() += period.parse::<f64>().unwrap();
        }
        let total: f64 = periods.values().sum();
        periods
            .values_mut()
            .for_each(|period| *period *= 100.0 / total);
        periods
    }
}
