// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! perf's commonest commands with no options: no error, true totals, and no unremarked zero.

use vm_pmu_guest_tests::{Plan, Suite};

use crate::models::RECORD;

const BRIEF: &str = "skew 100000";

fn counting(plan: Plan) -> Plan {
    let caches = "cache-misses,L1-dcache-load-misses,LLC-load-misses,dTLB-load-misses";
    plan.workloads(["skew"])
        .case("stat", format!("perf stat {BRIEF}"))
        .case("stat-d", format!("perf stat -d {BRIEF}"))
        .case(
            "caches",
            format!("perf stat -x ';' -e {caches},cpu/event=0xc0/ true"),
        )
}

/// The count is of the same run, as a slow host gives a profiled program more timer ticks.
fn totals(plan: Plan) -> Plan {
    let record = "perf record perf stat -x ';' -e cycles skew 1000000";
    plan.workloads(["skew"]).case("record", record)
}

fn all(plan: Plan) -> Plan {
    totals(counting(plan))
        .case("record-g", format!("perf record -g {BRIEF}"))
        .case("record-b", format!("perf record -b {BRIEF}"))
        .case("top", TOP)
        .case("mem", "perf mem -t load record true")
        .case("loads", format!("{RECORD} -d -e L1-dcache-loads:P {BRIEF}"))
}

/// Quits once it has shown the program.
const TOP: &str = "skew 1000000000 &
    mkfifo keys
    perf top --stdio <>keys | while read -r line; do
        case $line in *'[.] slow'*) echo \"$line\"; echo q 1<>keys ;; esac
    done";

static DEFAULT: Suite = Suite::new("plain", all);
static NEWEST: Suite = Suite::new("plain-newest", |plan| all(plan.debian("trixie-backports")));

#[track_caller]
fn assert_no_error(guest: &Suite, cases: &[&str]) {
    for name in cases {
        let case = guest.passed(name);
        let text = case.stderr_text().to_lowercase();
        for word in ["error", "fail", "warning", "cannot", "unable"] {
            assert!(!text.contains(word), "{}", *case);
        }
    }
    guest.assert_clean_log();
}

/// Each hardware event that reads zero must be named on the host.
#[track_caller]
fn assert_zeros_are_remarked(guest: &Suite) {
    let log = guest.host_log().to_lowercase();
    let is_software = |name: &str| ["context-switches", "cpu-migrations"].contains(&name);
    let report = guest.passed("stat-d").stderr_text().to_lowercase();
    let in_report = report.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|count| *count == "0").and(words.next())
    });
    let caches = guest.passed("caches").stat().0;
    assert_eq!(caches.len(), 5);
    let mut zeros = Vec::from_iter(in_report.map(str::to_owned));
    for line in caches.iter().filter(|line| line.value != "<not supported>") {
        assert_eq!(line.value, "0", "{line:?}");
        zeros.push(
            line.event
                .to_lowercase()
                .replace("cpu/event=0xc0/", "instructions"),
        );
    }
    for name in zeros.iter().filter(|name| !is_software(name)) {
        let name = if name.contains("topdown") {
            "topdown"
        } else {
            name
        };
        assert!(log.contains(name), "{name} is not in:\n{log}");
    }
}

#[track_caller]
fn assert_totals(guest: &Suite) {
    let case = guest.passed("record");
    let period = |line: &String| line.strip_prefix("skew")?.trim().parse::<u64>().ok();
    let sampled: u64 = case
        .recording()
        .fields("comm,period")
        .iter()
        .filter_map(period)
        .sum();
    let counted = case.stat().count("cycles");
    println!("{sampled} cycles in samples, and {counted} counted");
    assert!(sampled.abs_diff(counted) <= counted / 10);
}

#[test]
#[ignore = "long"]
fn a_profile_hardly_shows_the_guests_pmu_driver() {
    const PROFILERS: [(&str, &str); 3] = [
        ("cycles", "record"),
        ("loads", "record -d -e L1-dcache-loads:P"),
        ("mem", "mem record"),
    ];
    static GUEST: Suite = Suite::new("plain-driver", |plan| {
        let plan = plan
            .options(["--force-mem-loads"])
            .workloads(["measure", "skew"]);
        // Only the guest has its kernel's symbols.
        let report = "perf script -F period,ip,sym,iregs";
        PROFILERS.iter().fold(plan, |plan, (name, perf)| {
            plan.case(
                *name,
                format!("SAMPLES=700 perf {perf} -Icx measure run skew 500000 >log; {report}"),
            )
        })
    });
    let parts = ["pmu", "pebs", "x86_perf", "perf_adjust", "_pmc", "_msr"];
    for (name, _) in PROFILERS {
        let (mut all, mut in_driver) = (0.0, 0.0);
        for line in GUEST.passed(name).stdout_text().lines() {
            let period: f64 = line.split_whitespace().next().unwrap().parse().unwrap();
            all += period;
            // The timer's interrupt writes the APIC's MSRs, and IA32_TSC_DEADLINE by the driver's function.
            let is_timer = line.contains("apic") || line.trim_end().ends_with("CX:0x6e0");
            if parts.iter().any(|part| line.contains(part)) && !is_timer {
                in_driver += period;
            }
        }
        let percent = 100.0 * in_driver / all;
        println!("{name}: {percent:.2}% in the driver");
        assert!(percent < 2.0);
    }
}

fn assert_plain(guest: &Suite) {
    assert_no_error(
        guest,
        &["stat", "stat-d", "record", "record-g", "record-b", "top"],
    );
    assert!(guest.passed("top").stdout_text().contains("slow"));
    assert_zeros_are_remarked(guest);
    let log = guest.host_log();
    assert!(
        log.contains("mispredictions") && !log.contains("cache level"),
        "{log}"
    );

    let refused = guest.case("mem");
    assert!(
        refused.status != 0 && refused.stderr_text().contains("mem-loads"),
        "{}",
        *refused
    );
    let loads = guest.passed("loads").recording().fields("addr,data_src");
    let is_true = |line: &String| !line.starts_with("0 ") && line.contains("LVL N/A");
    assert!(!loads.is_empty() && loads.iter().all(is_true), "{loads:?}");
    assert_totals(guest);
    assert!(guest.total("traps_in_bursts") > guest.total("exits.msr"));
}

#[test]
fn with_the_default_perf() {
    assert_plain(&DEFAULT);
}

#[test]
#[ignore = "long"]
fn with_the_newest_perf() {
    assert_plain(&NEWEST);
}

#[test]
#[ignore = "long"]
fn totals_hold_under_the_kernels_own_throttling() {
    static GUEST: Suite = Suite::new("plain-sysctls", |plan| {
        totals(plan.options(["--default-sysctls"]))
    });
    assert_totals(&GUEST);
}

#[test]
#[ignore = "long"]
fn stat_runs_on_models_with_top_down() {
    const NEW: &str = "trixie-backports";
    static GUESTS: [Suite; 4] = [
        Suite::new("plain-spr", |plan| {
            counting(plan.options(["--model", "spr"]))
        }),
        Suite::new("plain-gnr", |plan| {
            counting(plan.options(["--model", "gnr"]))
        }),
        Suite::new("plain-spr-newest", |plan| {
            counting(plan.debian(NEW).options(["--model", "spr"]))
        }),
        Suite::new("plain-gnr-newest", |plan| {
            counting(plan.debian(NEW).options(["--model", "gnr"]))
        }),
    ];
    for guest in &GUESTS {
        assert_no_error(guest, &["stat", "stat-d"]);
        assert_zeros_are_remarked(guest);
    }
}

#[test]
#[ignore = "long"]
fn a_refused_perf_mem_gets_a_hint() {
    for suite in ["bookworm-backports", "trixie-backports"] {
        let output = vm_pmu_guest_tests::Run::new(&format!("plain-mem-{suite}"))
            .args([
                "run",
                "--debian",
                suite,
                "--timeout",
                "300",
                "--",
                "perf",
                "mem",
                "record",
                "true",
            ])
            .output();
        assert!(
            output.stderr_text().contains("--force-mem-loads"),
            "{output}"
        );
    }
}
