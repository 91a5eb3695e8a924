// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The translator and the tracer give the same counts, samples and branch stacks on the workloads.

use std::fs;

use vm_pmu_guest_tests::{Plan, Suite, workload_source};

use super::{EVENTS, LIBM};
use crate::models::{RECORD, UNDISTURBED};

const PERIOD: u64 = 251;

/// Each workload that runs the same instructions every time, with its arguments.
const WHOLE: &[&str] = &[
    "branch_gaps",
    "branch_kinds",
    "call_chain",
    "count_exec",
    "count_faults",
    "count_fork",
    "count_in_memory",
    "count_loop",
    "count_mix",
    "count_rep",
    "count_self",
    "count_signal",
    "count_syscalls",
    "count_threads",
    "countdown 2000",
    "debugger step",
    "fields 200",
    "gp_fault",
    "hot 1 200",
    "long_run",
    "naps 3",
    "reload_dynamic",
    "restore_fpu 5",
    "skew 10",
    "watched",
];

/// A short sleep may be over before the task is switched out, which would have emptied its stack.
const SLEEPERS: [&str; 2] = ["call_chain", "naps"];

/// Those that would take the tracer minutes. They get a second, and only their samples are compared.
const BEGINNINGS: &[&str] = &[
    "fault_in_loop",
    "loads",
    "mixed",
    "planted",
    "sprawl",
    "three_in_four",
    "words",
];

/// Those whose instructions depend on timing, that the copy never runs, or that use the PMU
/// themselves or only serve a test.
const LEFT_OUT: [&[&str]; 3] = [
    &[
        "changing",
        "race",
        "racy",
        "rdpmc",
        "restartable",
        "ticked",
        "undisturbed",
    ],
    &["calls_32"],
    &[
        "kexec",
        "known",
        "measure",
        "own_events",
        "presets",
        "sampled_total",
        "scripted",
        "unswitched",
    ],
];

fn name(command: &str) -> &str {
    command.split(' ').next().unwrap()
}

fn guest(plan: Plan) -> Plan {
    let record = format!("{UNDISTURBED} {RECORD} -q -e instructions:upp -b -c {PERIOD}");
    let mut plan = plan
        .options(["--counters", "exact", "--model", "spr", "--copy", LIBM])
        .workloads(WHOLE.iter().chain(BEGINNINGS).copied().map(name))
        .workloads(["unswitched"]);
    // `gp_fault` dies, and so does whatever reaches its limit.
    for command in WHOLE {
        let program = command.replacen(name(command), &format!("$(which {})", name(command)), 1);
        let stat = format!("unswitched perf stat -x ';' -o counts -e {EVENTS}");
        let script = format!("{record} {program} || true\n{stat} {program} || true");
        plan = plan.case(name(command), script);
    }
    BEGINNINGS.iter().fold(plan, |plan, name| {
        let program = format!("sh -c 'ulimit -t 1; exec {name}'");
        plan.case(*name, format!("{record} {program} || true"))
    })
}

static COPIED: Suite = Suite::new("workloads-copied", guest);
static TRACED: Suite = Suite::new("workloads-traced", |plan| {
    guest(plan).options(["--no-translator"])
});

fn samples(name: &str) -> [Vec<String>; 2] {
    [&COPIED, &TRACED].map(|guest| guest.passed(name).recording().fields("ip,brstack"))
}

#[test]
#[ignore = "long"]
fn the_translator_and_the_tracer_agree_on_the_workloads() {
    let mut different = Vec::new();
    for name in WHOLE.iter().copied().map(name) {
        let [copied, traced] = [&COPIED, &TRACED].map(|guest| {
            let text = fs::read_to_string(guest.passed(name).file("counts")).unwrap();
            let counts = text
                .lines()
                .filter_map(|line| line.split(';').next()?.parse().ok());
            Vec::<u64>::from_iter(counts)
        });
        assert!(copied.len() == 7 && copied[0] > 0, "{name}: {copied:?}");
        different.extend((copied != traced).then(|| format!("{name}: {copied:?}, {traced:?}")));
        let is_short = copied[0] < PERIOD;
        let [copied, traced] = samples(name);
        assert_eq!(copied.is_empty(), is_short, "{name}");
        let agree = |(one, other): (&String, &String)| {
            let is_cut = || one.starts_with(other) || other.starts_with(one);
            one == other || SLEEPERS.contains(&name) && is_cut()
        };
        let same = copied.len() == traced.len() && copied.iter().zip(&traced).all(agree);
        different.extend((!same).then(|| format!("{name}: samples")));
    }
    for name in BEGINNINGS {
        let [copied, traced] = samples(name);
        let len = copied.len().min(traced.len());
        assert!(len > 50, "{name}: {len} samples");
        different.extend((copied[..len] != traced[..len]).then(|| format!("{name}: samples")));
    }
    assert!(different.is_empty(), "{different:#?}");
    assert!(COPIED.total("instructions_in_copies") > 0);
    assert_eq!(TRACED.total("instructions_in_copies"), 0);
}

#[test]
fn no_workload_is_overlooked() {
    let listed = || {
        (WHOLE
            .iter()
            .chain(BEGINNINGS)
            .chain(LEFT_OUT.into_iter().flatten()))
        .copied()
        .map(name)
    };
    for entry in fs::read_dir(workload_source("hot").parent().unwrap()).unwrap() {
        let path = entry.unwrap().path();
        let stem = path.file_stem().unwrap();
        assert!(listed().any(|name| stem == name), "{}", path.display());
    }
}
