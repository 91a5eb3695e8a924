// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `exact` source, against programs whose every instruction is known.

use vm_pmu_guest_tests::{Counts, Plan, Suite, execution};

use crate::checks::assert_mixed_shares;
use crate::models::{
    RECORD, SPR_EXACT, SPR_EXACT_ONCE, SPR_EXACT_ONE_CPU, SPR_EXACT_TWO_CPUS, UNDISTURBED,
    ZEN4_EXACT, on_guests,
};

const PROGRAMS: [&str; 11] = [
    "count_loop",
    "count_mix",
    "count_syscalls",
    "count_faults",
    "count_signal",
    "count_fork",
    "count_exec",
    "count_threads",
    "count_rep",
    "count_in_memory",
    "count_self",
];

/// An event, and its true count.
type Event = (&'static str, fn(&Counts) -> u64);

/// The raw codes are those of Intel's list for Sapphire Rapids. SYSCALL is a far branch.
const INTEL_EVENTS: &[Event] = &[
    ("instructions:u", |known| known.instructions),
    ("branches:u", |known| known.branches + known.syscalls),
    ("r11c4:u", |known| known.conditional),
    ("r20c4:u", |known| known.taken),
    ("r02c4:u", |known| known.calls),
    ("r08c4:u", |known| known.returns),
    ("r81d0:u", |known| known.loads),
    ("r82d0:u", |known| known.stores),
];

const AMD_EVENTS: &[Event] = &[
    ("instructions:u", |known| known.instructions),
    ("branches:u", |known| known.branches + known.syscalls),
    ("ex_ret_cond:u", |known| known.conditional),
    ("ex_ret_near_ret:u", |known| known.returns),
];

const RUNS: usize = 10;

fn counting(plan: Plan, events: &[Event], runs: usize) -> Plan {
    let events: Vec<_> = events.iter().map(|(name, _)| *name).collect();
    PROGRAMS
        .iter()
        .fold(plan.workloads(PROGRAMS), |plan, program| {
            // Only -v prints each run's counts.
            let events = events.join(",");
            plan.case(
                *program,
                format!("perf stat -v -r {runs} -e {events} $(which {program})"),
            )
        })
}

pub fn on_intel(plan: Plan) -> Plan {
    counting(plan, INTEL_EVENTS, RUNS)
}

pub fn once_on_intel(plan: Plan) -> Plan {
    counting(plan, INTEL_EVENTS, 1)
}

pub fn on_amd(plan: Plan) -> Plan {
    counting(plan, AMD_EVENTS, 2)
}

pub fn debugging(plan: Plan) -> Plan {
    let stat = "perf stat -o stat -e instructions:u";
    plan.workloads(["watched", "debugger"])
        .case("watched", format!("watched; {stat} watched"))
        .case("ptrace", format!("{stat} debugger watch 4 0"))
}

/// A program of the host's, whose libc picks its routines when it starts.
const DYNAMIC: &str = "/usr/bin/nproc";

pub fn sampling(plan: Plan) -> Plan {
    let twelve = ["instructions:u,branches:u,r11c4:u,r20c4:u"; 3].join(",");
    let every_1000 =
        format!("{UNDISTURBED} {RECORD} --per-thread -e instructions:upp -c 1000 count_mix");
    plan.workloads(["count_mix", "count_syscalls"])
        .case(
            "pseudo",
            "perf stat -x ';' -e cpu/event=0xc0,umask=0x0/u,cpu/event=0x0,umask=0x1/u count_mix",
        )
        .case(
            "multiplex",
            format!("perf stat -x ';' -e {twelve} count_syscalls"),
        )
        .case("every-1000", every_1000)
}

/// Each case with a frequency, its event, and the words of a command line that keep `mixed` running for
/// a few hundred samples.
const FREQUENCIES: [(&str, &str, usize); 2] = [
    ("frequency", "", 3),
    ("frequency-plain", "-e instructions:u", 400),
];

/// For a frequency that the host cannot reach, Linux shortens the period as far as it can. A fast
/// host comes near perf's default, but none near this one.
pub fn at_a_frequency(plan: Plan) -> Plan {
    let fixed = format!("{UNDISTURBED} {RECORD} -e instructions:u -c 97 count_loop");
    let add = |plan: Plan, (case, event, words)| {
        plan.case(
            case,
            format!("{RECORD} -F 100000 {event} mixed $(seq 2 {words})"),
        )
    };
    (FREQUENCIES
        .into_iter()
        .fold(plan.workloads(["mixed", "count_loop"]), add))
    .case("then-fixed", fixed)
}

fn assert_true_counts(guest: &Suite, events: &[Event], runs: usize) {
    for program in PROGRAMS {
        let (log, known) = (guest.passed(program).stderr_text(), Counts::known(program));
        for (event, truth) in events {
            let count = |line: &str| {
                let counts = line.strip_prefix(event)?.strip_prefix(": ")?;
                counts.split(' ').next()?.parse().ok()
            };
            let counts: Vec<u64> = log.lines().filter_map(count).collect();
            assert_eq!(counts, vec![truth(&known); runs], "{event} of {program}");
        }
    }
}

#[test]
fn counts_are_true() {
    assert_true_counts(&SPR_EXACT_ONCE, INTEL_EVENTS, 1);
}

#[test]
#[ignore = "long"]
fn counts_are_true_on_one_vcpu() {
    assert_true_counts(&SPR_EXACT_ONE_CPU, INTEL_EVENTS, RUNS);
}

#[test]
#[ignore = "long"]
fn counts_are_true_on_two_vcpus() {
    assert_true_counts(&SPR_EXACT_TWO_CPUS, INTEL_EVENTS, RUNS);
}

#[test]
#[ignore = "long"]
fn counts_are_true_on_amd() {
    assert_true_counts(&ZEN4_EXACT, AMD_EVENTS, 2);
}

#[test]
fn the_pseudo_encoding_counts_instructions() {
    let stat = SPR_EXACT.passed("pseudo").stat();
    for event in ["cpu/event=0xc0,umask=0x0/u", "cpu/event=0x0,umask=0x1/u"] {
        assert_eq!(stat.count(event), Counts::known("count_mix").instructions);
    }
}

#[test]
fn twelve_events_multiplex() {
    let lines = SPR_EXACT.passed("multiplex").stat().0;
    assert_eq!(lines.len(), 12);
    assert!(lines.iter().any(|line| line.running < 100.0), "{lines:?}");
    for line in lines {
        assert!(
            line.value.parse::<u64>().is_ok_and(|count| count > 0),
            "{line:?}"
        );
    }
}

#[test]
fn samples_fall_on_every_thousandth_instruction() {
    let samples = SPR_EXACT.passed("every-1000").recording().samples();
    let history = execution("count_mix", &[]);
    let expected: Vec<_> = history
        .iter()
        .skip(999)
        .step_by(1000)
        .map(|step| step.ip)
        .collect();
    assert_eq!(
        Vec::from_iter(samples.iter().map(|sample| sample.ip)),
        expected
    );
}

on_guests!(a_program_sampled_at_a_frequency_advances, [SPR_EXACT], long: [ZEN4_EXACT]);

fn a_program_sampled_at_a_frequency_advances(guest: &Suite) {
    let instructions = execution("mixed", &[]).len();
    for (case, _, words) in FREQUENCIES {
        let recording = guest.passed(case).recording();
        assert_mixed_shares(&recording.samples(), 20.0);
        // The copies of a record share its time.
        let mut taken = recording.times();
        taken.dedup();
        let spacing = words * instructions / taken.len();
        assert!(spacing >= 1000, "{case}: {spacing}");
    }
    let samples = guest.passed("then-fixed").recording().samples().len() as u64;
    assert_eq!(samples, Counts::known("count_loop").instructions / 97);
}

#[test]
#[ignore = "long"]
fn a_frequency_gives_the_shares_of_a_period() {
    const CASES: [&str; 4] = ["-c $PERIOD", "-F 997", "-F 997 -e instructions:u", "-q"];
    /// A frequency goes by time, so the copy needs a longer program for as many samples.
    fn guest(plan: Plan, words: u32, period: u32) -> Plan {
        let plan = plan.options(["--counters", "exact"]).workloads(["mixed"]);
        CASES
            .iter()
            .enumerate()
            .fold(plan, |plan, (number, options)| {
                let script = format!("PERIOD={period}; {RECORD} {options} mixed $(seq {words})");
                plan.case(number.to_string(), script)
            })
    }
    static GUESTS: [Suite; 2] = [
        Suite::new("exact-frequency", |plan| guest(plan, 1500, 499_979)),
        Suite::new("traced-frequency", |plan| {
            guest(plan.options(["--no-translator"]), 24, 9973)
        }),
    ];
    for guest in &GUESTS {
        for number in 0..CASES.len() {
            assert_mixed_shares(
                &guest.passed(&number.to_string()).recording().samples(),
                5.0,
            );
        }
    }
}

#[test]
fn all_four_of_the_guests_breakpoints_fire() {
    assert_eq!(
        SPR_EXACT.passed("watched").stdout_text(),
        "10\n20\n30\n40\n".repeat(2)
    );
    assert_eq!(SPR_EXACT.passed("ptrace").stdout_text(), "20\n");
}

#[test]
#[ignore = "long"]
fn a_dynamic_program_has_one_count_in_any_boot() {
    fn guest(plan: Plan) -> Plan {
        let script =
            format!("for _ in 1 2 3 4 5; do perf stat -x ';' -e instructions:u {DYNAMIC}; done");
        plan.options(["--counters", "exact", "--copy", DYNAMIC])
            .case("dynamic", script)
    }
    static GUESTS: [Suite; 2] = [Suite::new("repeat-1", guest), Suite::new("repeat-2", guest)];
    let lines = GUESTS
        .iter()
        .flat_map(|guest| guest.passed("dynamic").stat().0);
    let counts = Vec::from_iter(lines.map(|line| line.value.parse::<u64>().unwrap()));
    assert!(counts[0] > 100_000);
    assert_eq!(counts, [counts[0]; 10]);
}
