// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What profiling costs one command in a guest, as the `measure` workload reports it.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::command::stdout_of;

/// The totals of every exit that the PMU causes.
pub const ALL_EXITS: &[&str] = &["exits.msr", "exits.rdpmc", "exits.debug", "exits.kick"];

/// The folder of real text that the programs read. Give it to the guest with `--copy`.
pub const TEXTS: &str = "/usr/share/common-licenses";

/// BusyBox's programs: a name, its arguments, and how many copies of [`TEXTS`] take it about half a
/// second in the emulated host.
pub const TEXT_PROGRAMS: [(&str, &str, usize); 4] = [
    ("gzip", "-c", 8),
    ("sort", "", 6),
    (
        "awk",
        "'{ for (i = 1; i <= NF; i++) n[$i]++ } END { for (w in n) print w, n[w] }'",
        2,
    ),
    ("bzip2", "-c", 3),
];

/// The folder of the standard library of Debian's Python.
pub fn python_library() -> String {
    let script = "import sysconfig; print(sysconfig.get_path('stdlib'), end='')";
    stdout_of(Command::new("/usr/bin/python3").args(["-c", script]))
}

/// A script that runs [`TEXT_PROGRAMS`] under `measure`, all under the command `profiler`.
///
/// They read the first `bytes` of the text, or else their number of copies of it.
pub fn measure_programs(profiler: &str, bytes: Option<usize>) -> String {
    let head = bytes.map_or(String::new(), |bytes| format!("| head -c {bytes}"));
    let programs = TEXT_PROGRAMS.map(|(name, arguments, copies)| {
        let files = "text ".repeat(if bytes.is_some() { 1 } else { copies });
        format!("measure {name} busybox {name} {arguments} {files}")
    });
    let programs = programs.join("\n");
    format!(
        "cat {TEXTS}/* {head} >text\n{profiler} sh -ec {}\nrm text\n",
        shell_words::quote(&programs)
    )
}

/// One run of `measure`.
#[derive(Clone, Debug)]
pub struct Measurement(Value);

impl Measurement {
    /// Reads the lines that `measure` printed.
    #[track_caller]
    pub fn parse(output: &str) -> Vec<Self> {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|e| panic!("{e}: {line}"));
        output.lines().map(parse).map(Self).collect()
    }

    /// The label that `measure` was given.
    pub fn label(&self) -> &str {
        self.0["label"].as_str().unwrap()
    }

    /// The time that the command took, by the guest's clock.
    pub fn seconds(&self) -> f64 {
        self.0["seconds"].as_f64().unwrap()
    }

    /// How much the sum of some totals of `--stats`, such as `exits.msr`, grew meanwhile.
    #[track_caller]
    pub fn total(&self, names: &[&str]) -> f64 {
        let at = |moment: &str, name: &str| {
            let total = name.split('.').fold(&self.0[moment], |all, key| &all[key]);
            total.as_f64().unwrap_or_else(|| panic!("no total {name}"))
        };
        let growth = |name: &&str| at("after", name) - at("before", name);
        names.iter().map(growth).sum()
    }

    /// One sum of totals over another.
    #[track_caller]
    pub fn ratio(&self, names: &[&str], per: &[&str]) -> f64 {
        self.total(names) / self.total(per)
    }
}

/// The rate of this machine's time-stamp counter, which is that of its guests' cycles.
pub fn tsc_hz() -> u64 {
    // SAFETY: every x86-64 CPU has RDTSC.
    let read = || (Instant::now(), unsafe { std::arch::x86_64::_rdtsc() });
    let start = read();
    sleep(Duration::from_millis(200));
    let end = read();
    ((end.1 - start.1) as f64 / (end.0 - start.0).as_secs_f64()) as u64
}
