// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a new user types, with nothing tuned: an ordinary program, and the kernel's own sysctls.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use vm_pmu_guest_tests::{Suite, scratch, workload_source};

use crate::checks::{ROUNDS_FOR_RANKING, assert_hot_ranking, assert_hot_stacks};

/// `hot` as gcc builds it by default: position-independent and dynamically linked.
static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = scratch("quick-start-program").join("prog");
    let mut gcc = Command::new("gcc");
    gcc.args(["-O2", "-o"])
        .arg(&program)
        .arg(workload_source("hot"));
    assert!(gcc.status().unwrap().success());
    program
});

static GUEST: Suite = Suite::new("quick-start", |plan| {
    let program = PROGRAM.to_str().unwrap();
    let quoted = shell_words::quote(program);
    plan.options(["--default-sysctls", "--copy", program])
        .workloads(["hot"])
        .case("sysctl", "cat /proc/sys/kernel/perf_cpu_time_max_percent")
        // Before anything else makes the kernel lower its sample rate.
        .case(
            "default-rate",
            format!("perf record -e cycles -b hot {ROUNDS_FOR_RANKING}"),
        )
        .case(
            "report",
            format!(
                "perf record -b -c 10000000 {quoted} {ROUNDS_FOR_RANKING} && perf report --stdio"
            ),
        )
});

/// Whether a report has a line for branches that stay within the function.
fn lists_pair(report: &str, function: &str) -> bool {
    let symbol = format!("[.] {function}");
    report
        .lines()
        .any(|line| line.matches(&symbol).count() == 2)
}

#[test]
#[ignore = "long"]
fn guest_report_prints_branch_pairs() {
    let report = GUEST.passed("report").stdout_text();
    assert!(report.contains("Source Symbol"), "{report}");
    assert!(lists_pair(&report, "three_quarters"), "{report}");
    assert!(lists_pair(&report, "one_quarter"), "{report}");
}

#[test]
#[ignore = "long"]
fn host_report_has_symbols() {
    let report = GUEST
        .passed("report")
        .recording()
        .perf("report", &["--stdio"]);
    assert!(lists_pair(&report, "three_quarters"), "{report}");
}

#[test]
#[ignore = "long"]
fn branches_at_the_default_rate_finish() {
    assert_eq!(GUEST.passed("sysctl").stdout_text(), "25\n");
    let recording = GUEST.passed("default-rate").recording();
    assert_hot_ranking(&recording.samples());
    assert_hot_stacks(&recording);
}

#[test]
#[ignore = "long"]
fn kernel_log_is_clean() {
    GUEST.assert_clean_log();
}
