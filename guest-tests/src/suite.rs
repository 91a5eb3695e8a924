// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One boot that serves many tests.

use std::ffi::OsString;
use std::ops::Deref;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, fs};

use serde_json::Value;

use crate::workload::workload_dir;
use crate::{Output, Recording, Run, ScriptedHost, Stat, read, read_text, workload};

/// What the kernel logs when the PMU, or the tracing of the guest, has misled it.
const KERNEL_COMPLAINTS: &[&str] = &[
    "WARNING:",
    "Call Trace:",
    "BUG:",
    "Oops",
    "unchecked MSR access",
    "NMI received for unknown reason",
    "irq loop stuck",
    "Broken PMU",
    "Broken BIOS",
];

/// What a guest is given, and what it runs.
pub struct Plan {
    host: Option<ScriptedHost>,
    debian: Option<&'static str>,
    options: Vec<OsString>,
    workloads: Vec<String>,
    cases: Vec<(String, String)>,
    case_seconds: u64,
    seconds: u64,
}

impl Plan {
    /// Runs the guest on a host with a scripted PMU.
    pub fn host(mut self, host: ScriptedHost) -> Self {
        self.host = Some(host);
        self
    }

    /// Takes the kernels, perf and QEMU from a suite of Debian, whatever `VM_PMU_DEBIAN` says.
    pub fn debian(mut self, suite: &'static str) -> Self {
        self.debian = Some(suite);
        self
    }

    /// Adds options of `vm-pmu run`.
    pub fn options(mut self, options: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.options.extend(options.into_iter().map(Into::into));
        self
    }

    /// Puts these programs from `workloads/` on the guest's `PATH`.
    pub fn workloads(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.workloads.extend(names.into_iter().map(Into::into));
        self
    }

    /// Adds a script for BusyBox's `sh -e`. It runs after the earlier ones, in a folder of its own.
    pub fn case(mut self, name: impl Into<String>, script: impl Into<String>) -> Self {
        let name = name.into();
        assert!(
            self.cases.iter().all(|(other, _)| *other != name),
            "two cases are named {name}"
        );
        self.cases.push((name, script.into()));
        self
    }

    /// Sets the seconds that one case and the whole guest may take, in place of 400 and 1500.
    pub fn timeouts(mut self, case_seconds: u64, seconds: u64) -> Self {
        self.case_seconds = case_seconds;
        self.seconds = seconds;
        self
    }

    /// Boots the guest, and returns the folder with its results.
    fn run(mut self, name: &str) -> PathBuf {
        if let Ok(wanted) = env::var("VM_PMU_CASES") {
            self.cases
                .retain(|(case, _)| wanted.split(',').any(|name| name == case));
        }
        let mut run = match self.host {
            Some(_) => Run::preloadable(name),
            None => Run::new(name),
        };
        run.command()
            .envs(self.debian.map(|suite| ("VM_PMU_DEBIAN", suite)));
        let dir = run.dir().to_owned();
        let scripts = dir.join("scripts");
        let driver = scripts.join("run-cases.sh");
        fs::create_dir(&scripts).unwrap();
        fs::write(&driver, include_str!("run-cases.sh")).unwrap();
        for (name, script) in &self.cases {
            fs::write(scripts.join(name), script).unwrap();
        }

        let programs = self.workloads.iter().map(|name| workload(name));
        let copies: Vec<_> = programs.chain([scripts.clone()]).collect();
        if let Some(host) = &mut self.host {
            host.copies.extend_from_slice(&copies);
            host.enter(&mut run);
            run.args(["vm-pmu"]);
        }
        run.args(["run", "--isolated", "--out", "out", "--stats", "stats.json"])
            .args(["--timeout", &self.seconds.to_string()])
            .args(&self.options);
        for path in copies {
            run.args(["--copy"]).args([path]);
        }
        run.args(["--", "sh"])
            .args([driver, scripts, workload_dir()])
            .args([self.case_seconds.to_string()])
            .args(self.cases.iter().map(|(name, _)| name))
            // Later than the command's own timeout, which also shows the guest's console.
            .timeout(Duration::from_secs(self.seconds + 300))
            .output()
            .success();
        dir
    }
}

/// A guest that boots when a test first asks for one of its results.
pub struct Suite {
    name: &'static str,
    plan: fn(Plan) -> Plan,
    /// The folder with the results, or `None` if the guest failed.
    results: OnceLock<Option<PathBuf>>,
}

impl Suite {
    /// Declares a suite. Its `name` names its scratch folder, so no other suite may share it.
    pub const fn new(name: &'static str, plan: fn(Plan) -> Plan) -> Self {
        Self {
            name,
            plan,
            results: OnceLock::new(),
        }
    }

    fn plan(&self) -> Plan {
        (self.plan)(Plan {
            host: None,
            debian: None,
            options: Vec::new(),
            workloads: Vec::new(),
            cases: Vec::new(),
            case_seconds: 400,
            seconds: 1500,
        })
    }

    #[track_caller]
    fn results(&self) -> &PathBuf {
        // Catching the panic keeps each waiting test from booting the failed guest again.
        let boot = || panic::catch_unwind(AssertUnwindSafe(|| self.plan().run(self.name))).ok();
        match self.results.get_or_init(boot) {
            Some(dir) => dir,
            None => panic!(
                "the guest of suite {} failed; its first test says why",
                self.name
            ),
        }
    }

    /// The results of a case, whatever its exit status.
    #[track_caller]
    pub fn case(&self, name: &str) -> Case {
        let dir = self.results().join("out").join(name);
        assert!(dir.exists(), "suite {} ran no case {name}", self.name);
        let status = read_text(dir.join("status")).trim().parse().unwrap();
        Case {
            output: Output::load(&dir, status),
            dmesg: read_text(dir.join("kernel.log")),
            dir,
            debian: self.plan().debian,
        }
    }

    /// The results of a case, which must have exited with zero and drawn no kernel complaint.
    #[track_caller]
    pub fn passed(&self, name: &str) -> Case {
        let case = self.case(name);
        assert_no_complaint(&case.dmesg);
        case.success();
        case
    }

    /// The guest's kernel log, from its boot to its last case.
    #[track_caller]
    pub fn dmesg(&self) -> String {
        let mut log = read_text(self.results().join("out/boot.log"));
        for (name, _) in self.plan().cases {
            let file = self.results().join("out").join(name).join("kernel.log");
            // VM_PMU_CASES may have left the case out.
            if file.exists() {
                log += &read_text(file);
            }
        }
        log
    }

    /// Asserts that the kernel logged no warning, oops, unchecked MSR access or unknown NMI.
    #[track_caller]
    pub fn assert_clean_log(&self) {
        let log = self.dmesg();
        assert!(log.contains("Linux version"), "the log's start is missing");
        assert_no_complaint(&log);
    }

    /// All that `--stats` wrote, for the whole boot.
    #[track_caller]
    pub fn stats(&self) -> Value {
        serde_json::from_slice(&read(self.results().join("stats.json"))).unwrap()
    }

    /// One total from `--stats`, such as `pmis` or `exits.msr`.
    #[track_caller]
    pub fn total(&self, name: &str) -> u64 {
        let stats = self.stats();
        name.split('.')
            .fold(&stats, |value, key| &value[key])
            .as_u64()
            .unwrap_or_else(|| panic!("no total {name} in {stats}"))
    }

    /// What `vm-pmu` itself logged.
    #[track_caller]
    pub fn host_log(&self) -> String {
        read_text(self.results().join("stderr"))
    }
}

#[track_caller]
fn assert_no_complaint(log: &str) {
    let complaint: Vec<_> = log
        .lines()
        .skip_while(|line| !KERNEL_COMPLAINTS.iter().any(|text| line.contains(text)))
        .take(40)
        .collect();
    assert!(
        complaint.is_empty(),
        "the guest's kernel complained:\n{}",
        complaint.join("\n")
    );
}

/// What one case left behind. It dereferences to the script's [`Output`].
pub struct Case {
    output: Output,
    dir: PathBuf,
    debian: Option<&'static str>,
    /// What the guest's kernel logged while the case ran.
    pub dmesg: String,
}

impl Case {
    /// The host's copy of a file that the case wrote.
    pub fn file(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// The case's `perf.data`, which must come from the PMU.
    ///
    /// Where the PMU fails it, perf quietly samples with a timer and gives a plausible profile.
    #[track_caller]
    pub fn recording(&self) -> Recording {
        let recording = Recording::from_debian(self.file("perf.data"), self.debian);
        let events = recording.perf("evlist", &[]);
        assert!(!events.contains("-clock"), "perf fell back to {events}");
        recording
    }

    /// The counts that `perf stat -x ';'` wrote to the case's standard error.
    pub fn stat(&self) -> Stat {
        Stat::parse(&self.stderr_text())
    }
}

impl Deref for Case {
    type Target = Output;

    fn deref(&self) -> &Output {
        &self.output
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expected_notices_are_no_complaint() {
        assert_no_complaint(
            "core: CPUID marked event: 'cache misses' unavailable\n\
             INFO: NMI handler (perf_event_nmi_handler) took too long to run: 1.2 msecs\n",
        );
    }

    #[test]
    #[should_panic(expected = "unknown reason 20")]
    fn unknown_nmi_is_a_complaint() {
        assert_no_complaint("ok\n[ 9.1] Uhhuh. NMI received for unknown reason 20 on CPU 0.\n");
    }
}
