// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest's perf on the default model, with page-table isolation on and off.

use std::collections::HashSet;

use vm_pmu_guest_tests::{Branch, Case, Plan, Program, Recording, Suite, is_kernel, tsc_hz};

use crate::checks::{
    ROUNDS_FOR_SHARES, assert_hot_ranking, assert_hot_shares, assert_hot_stacks, assert_real_ips,
    assert_true_stacks,
};

static PTI_ON: Suite = Suite::new("perf-pti-on", |plan| cases(plan, "pti=on"));
static PTI_OFF: Suite = Suite::new("perf-pti-off", |plan| cases(plan, "pti=off"));

/// The rounds of `hot` in the counting cases, and the loop iterations in each.
const COUNTED_ROUNDS: u64 = 5;
const STEPS_PER_ROUND: u64 = 4_000_000;

fn cases(plan: Plan, pti: &str) -> Plan {
    // These options save time at the start and the end of a recording.
    let record = |args: &str| format!("perf record --no-buildid --no-bpf-event {args}");
    let branches =
        |event: &str, command: &str| record(&format!("-e {event} -b -c 10000000 {command}"));
    let tickless = |script: String| format!("taskset 2 {script}");
    let long_hot = format!("hot {ROUNDS_FOR_SHARES}");
    let stat = |args: &str| format!("perf stat {args} hot {COUNTED_ROUNDS}");
    plan.options(["--cpus", "2", "--counters", "clock", "--append", pti])
        // Under emulation the timer tick takes a tenth of a CPU, or more on a busy machine. Without
        // it, a profile of both rings on CPU 1 is all the program's.
        .options(["--append", "nohz_full=1"])
        .workloads(["hot", "rdpmc", "gp_fault", "branch_kinds"])
        // First, while no counter has ever been enabled.
        .case("rdpmc", "rdpmc")
        .case("cpuinfo", "grep ^flags /proc/cpuinfo")
        .case("stat", stat(""))
        .case(
            "stat-rings",
            tickless(stat("-x ';' -e task-clock,cycles,cycles:u,cycles:k")),
        )
        .case("stat-hidden", "perf stat -x ';' -e cache-misses true")
        .case("record", "perf record hot 5")
        .case("period", record("-e cycles:u -c 10000000 hot"))
        .case("call-graph", record("-g hot 3"))
        .case(
            "precise",
            tickless(record("-e cycles:pp -c 10000000 hot 40")),
        )
        .case("branches", branches("cycles:u", &long_hot))
        .case(
            "precise-branches",
            tickless(branches("cycles:pp", &long_hot)),
        )
        .case("branch-kinds", branches("cycles:u", "branch_kinds long"))
        .case("gp-idle", "gp_fault")
        .case(
            "gp-traced",
            record("-e cycles:pp -b -c 5000000 -- sh -c 'gp_fault; echo $?'"),
        )
}

/// Makes two tests of each function, one for each guest. All other suites run without isolation.
macro_rules! with_and_without_pti {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            #[ignore = "long"]
            fn pti_on() {
                super::$test(&super::PTI_ON);
            }

            #[test]
            #[ignore = "long"]
            fn pti_off() {
                super::$test(&super::PTI_OFF);
            }
        }
    )*};
}

with_and_without_pti![
    isolation_is_as_asked,
    kernel_finds_pebs_and_lbr,
    kernel_log_is_clean,
    plain_stat_counts_cycles,
    stat_splits_cycles_by_ring,
    unbacked_event_is_not_supported,
    plain_record_uses_pebs,
    shares_are_right,
    call_graphs_reach_main,
    precise_samples_are_right,
    user_branches_are_real,
    precise_branches_are_real,
    every_kind_of_branch_is_real,
    rdpmc_agrees_with_read,
    rdpmc_works_while_disabled,
    rdpmc_faults_where_it_should,
    real_gp_gives_sigsegv,
    totals_cover_the_recordings,
];

fn isolation_is_as_asked(guest: &Suite) {
    let flags = guest.passed("cpuinfo").stdout_text();
    let cpus_with_pti = flags.split_whitespace().filter(|&f| f == "pti").count();
    let expected = if std::ptr::eq(guest, &PTI_ON) { 2 } else { 0 };
    assert_eq!(cpus_with_pti, expected);
}

fn kernel_finds_pebs_and_lbr(guest: &Suite) {
    let log = guest.dmesg();
    let banner = log
        .lines()
        .find(|line| line.contains("Performance Events:"));
    let banner = banner.expect("the kernel probed no PMU");
    for feature in [
        "PEBS fmt4+-baseline",
        "Architectural LBR",
        "32-deep LBR",
        "full-width",
    ] {
        assert!(banner.contains(feature), "no {feature} in: {banner}");
    }
}

fn kernel_log_is_clean(guest: &Suite) {
    guest.assert_clean_log();
}

fn plain_stat_counts_cycles(guest: &Suite) {
    let report = guest.passed("stat").stderr_text();
    let cycles =
        report.lines().find_map(
            |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                [count, "cycles", ..] => count.replace(',', "").parse::<u64>().ok(),
                _ => None,
            },
        );
    // Each step waits for the multiplication of the one before.
    assert!(cycles > Some(COUNTED_ROUNDS * STEPS_PER_ROUND), "{report}");
}

fn stat_splits_cycles_by_ring(guest: &Suite) {
    let stat = guest.passed("stat-rings").stat();
    let [all, user, kernel] = ["cycles", "cycles:u", "cycles:k"].map(|event| stat.count(event));
    assert!(user > kernel, "{stat:#?}");
    assert!(all.abs_diff(user + kernel) < all / 10, "{stat:#?}");

    let milliseconds: f64 = stat.lines("task-clock")[0].value.parse().unwrap();
    // The guest's clock also runs while the host has taken its CPU away.
    let share_of_tsc = all as f64 / (milliseconds / 1e3 * tsc_hz() as f64);
    assert!((0.4..1.05).contains(&share_of_tsc), "{stat:#?}");
}

fn unbacked_event_is_not_supported(guest: &Suite) {
    let stat = guest.passed("stat-hidden").stat();
    assert_eq!(stat.lines("cache-misses")[0].value, "<not supported>");
}

/// Asserts that all samples came from PEBS records, at instructions of `hot`.
#[track_caller]
fn assert_precise(recording: &Recording) {
    let samples = recording.samples();
    assert_real_ips(&Program::workload("hot"), &samples);
    assert_eq!(recording.count_exact_samples(), samples.len());
}

fn plain_record_uses_pebs(guest: &Suite) {
    let recording = guest.passed("record").recording();
    assert_precise(&recording);
    assert_hot_ranking(&recording.samples());
}

fn shares_are_right(guest: &Suite) {
    let recording = guest.passed("period").recording();
    assert_real_ips(&Program::workload("hot"), &recording.samples());
    assert_hot_shares(&recording);
}

fn call_graphs_reach_main(guest: &Suite) {
    let chains = guest.passed("call-graph").recording().call_chains();
    for function in ["three_quarters", "one_quarter"] {
        let inside: Vec<_> = chains
            .iter()
            .filter(|chain| chain.first().is_some_and(|name| name == function))
            .collect();
        let from_main = inside.iter().filter(|chain| chain[1] == "main").count();
        // A sample in the prologue, before the frame exists, skips its caller.
        assert!(from_main * 10 > inside.len() * 9, "{function}: {inside:?}");
    }
}

fn precise_samples_are_right(guest: &Suite) {
    let recording = guest.passed("precise").recording();
    assert_precise(&recording);
    assert_hot_shares(&recording);
}

fn user_branches_are_real(guest: &Suite) {
    let recording = guest.passed("branches").recording();
    let stacks = recording.branch_stacks();
    for branch in stacks.iter().flatten() {
        assert!(
            !is_kernel(branch.from) && !is_kernel(branch.to),
            "{branch:x?}"
        );
    }
    assert_hot_stacks(&recording);
    assert_hot_shares(&recording);
}

fn precise_branches_are_real(guest: &Suite) {
    let recording = guest.passed("precise-branches").recording();
    let (program, stacks) = (Program::workload("hot"), recording.branch_stacks());
    assert_precise(&recording);
    assert_hot_stacks(&recording);
    assert_hot_shares(&recording);

    // The record describes one moment: its instruction is the youngest branch, or follows it.
    for (sample, stack) in recording.samples().iter().zip(&stacks) {
        if let Some(youngest) = stack.first()
            && !is_kernel(sample.ip)
            && youngest.from != sample.ip
        {
            program.check_straight_line(youngest.to, sample.ip).unwrap();
        }
    }
}

fn every_kind_of_branch_is_real(guest: &Suite) {
    let program = Program::workload("branch_kinds");
    let stacks = guest.passed("branch-kinds").recording().branch_stacks();
    assert_true_stacks(&program, &stacks);
    let kind = |branch: &Branch| program.instruction(branch.from)?.kind;
    let kinds: HashSet<_> = stacks.iter().flatten().filter_map(kind).collect();
    assert_eq!(kinds.len(), 6, "{kinds:?}");
}

/// The values that the `rdpmc` workload printed under a name.
fn observed(case: &Case, name: &str) -> Vec<u64> {
    case.stdout_text()
        .lines()
        .filter_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
        .map(|value| value.parse().unwrap())
        .collect()
}

fn rdpmc_agrees_with_read(guest: &Suite) {
    // The two ways of reading alternate, with work in between.
    let readings = observed(&guest.passed("rdpmc"), "reading");
    assert_eq!(readings.len(), 40);
    assert!(readings.is_sorted_by(|a, b| a < b), "{readings:?}");
}

fn rdpmc_works_while_disabled(guest: &Suite) {
    let case = guest.passed("rdpmc");
    assert_eq!(observed(&case, "faults_before_enable"), [0]);
    assert_eq!(observed(&case, "faults_after_disable"), [0]);
    // Linux clears unused counters at a context switch.
    let stopped = observed(&case, "stopped");
    assert!(stopped[1] == stopped[0] || stopped[1] == 0, "{stopped:?}");
}

fn rdpmc_faults_where_it_should(guest: &Suite) {
    let case = guest.passed("rdpmc");
    assert_eq!(observed(&case, "faults_before_mapping"), [1]);
    assert_eq!(observed(&case, "faults_on_missing_counter"), [1]);
    assert_eq!(observed(&case, "faults_after_unmapping"), [1]);
}

fn real_gp_gives_sigsegv(guest: &Suite) {
    let seen = "faults 1500, wrong vector 0, with selector 500\n";
    let killed = 128 + libc::SIGSEGV;

    let idle = guest.case("gp-idle");
    assert_eq!((idle.status, &*idle.stdout_text()), (killed, seen));
    let traced = guest.passed("gp-traced");
    assert_eq!(traced.stdout_text(), format!("{seen}{killed}\n"));
}

fn totals_cover_the_recordings(guest: &Suite) {
    let recorded = guest.passed("branches").recording().samples().len() as u64;
    for name in [
        "samples",
        "pmis",
        "exits.msr",
        "traps_in_bursts",
        "exits.debug",
        "exits.kick",
    ] {
        assert!(guest.total(name) >= recorded, "{name}: {}", guest.stats());
    }
    // A sample's RDPMC is served in a burst, and a program's own is not.
    assert!(guest.total("exits.rdpmc") > 0);
}
