// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `hardware` source under a real guest, on the scripted host.

mod decoder;
mod drivers;
mod selftest;

use serde_json::Value;
use vm_pmu_guest_tests::{Run, ScriptedHost, Suite, read_text};

use crate::checks::{assert_hot_ranking, assert_hot_stacks};

/// The slots in a unit of `scripted work`.
const UNIT: u64 = 255_000_000;

/// Each top-down event with its share of 255 in mix 0, as `workloads/scripted.c` states them.
const SHARES: [(&str, u64); 8] = [
    ("topdown-retiring", 102),
    ("topdown-bad-spec", 17),
    ("topdown-fe-bound", 51),
    ("topdown-be-bound", 85),
    ("topdown-heavy-ops", 34),
    ("topdown-br-mispredict", 11),
    ("topdown-fetch-lat", 40),
    ("topdown-mem-bound", 68),
];

static GUEST: Suite = Suite::new("hardware", |plan| {
    let metrics = SHARES.map(|share| share.0).join(",");
    let generic = "cycles,instructions,ref-cycles,branches,branch-misses,cache-misses";
    plan.host(ScriptedHost::default())
        .options(["--model", "spr"])
        .workloads(["hot", "scripted"])
        .case("stat", format!("perf stat -x ';' -e {generic} hot 1"))
        .case("record", "perf record -e cycles:u -c 2000000 hot 2 3000000")
        .case(
            "branches",
            "perf record -e cycles:upp -b -c 10000000 hot 1 3000000",
        )
        .case(
            "miss",
            "perf record -e cache-misses:upp -d -c 10000000 hot 5",
        )
        .case(
            "two",
            "perf record -e cycles:u,branches:u -c 2000000 hot 1 3000000",
        )
        .case("storm", "perf record -e cycles:u -c 1 hot 1")
        .case(
            "topdown",
            format!(
                "scripted work 1 1000000 &
                 perf stat -x ';' -e '{{slots,{metrics}}},context-switches' scripted work 0 40
                 perf stat -x ';' -o level1 -M TopdownL1 scripted work 0 10"
            ),
        )
});

#[test]
fn every_generic_event_counts() {
    let stat = GUEST.passed("stat").stat();
    // All of the scripted events count the same time.
    let cycles = stat.count("cycles");
    assert!(cycles > 1_000_000, "{stat:?}");
    assert_eq!(stat.0.len(), 6, "{stat:?}");
    for line in &stat.0 {
        let count = stat.count(&line.event);
        assert!((cycles / 2..cycles * 2).contains(&count), "{stat:?}");
    }
}

#[test]
fn overflows_give_a_true_profile() {
    assert_hot_ranking(&GUEST.passed("record").recording().samples());
}

#[test]
fn two_events_that_wait_for_their_own_kicks_both_get_samples() {
    let events = GUEST.passed("two").recording().fields("event");
    for name in ["cycles", "branches"] {
        let samples = events.iter().filter(|event| event.contains(name)).count();
        assert!(samples >= 3, "{samples} of {} are {name}", events.len());
    }
}

#[test]
fn precise_samples_have_true_branches() {
    assert_hot_stacks(&GUEST.passed("branches").recording());
}

#[test]
fn without_host_records_a_precise_miss_has_no_data_address() {
    let addresses = GUEST.passed("miss").recording().fields("addr");
    assert!(!addresses.is_empty());
    assert!(addresses.iter().all(|a| a == "0"), "{addresses:?}");
}

#[test]
fn a_period_of_one_lets_the_guest_finish() {
    assert!(!GUEST.passed("storm").recording().samples().is_empty());
}

#[test]
fn topdown_shows_the_scripts_slots_and_shares_beside_another_task() {
    let stat = GUEST.passed("topdown").stat();
    assert!(stat.count("context-switches") >= 20, "{stat:?}");
    // Each run of the vCPU adds one slot.
    let slots = stat.count("slots");
    assert!((40 * UNIT..40 * UNIT + 100_000).contains(&slots), "{slots}");
    for (event, share) in SHARES {
        // PERF_METRICS resolves one part in 255.
        let error = stat.count(event).abs_diff(slots * share / 255);
        assert!(error <= slots / 255, "{event} in {stat:?}");
    }
}

#[test]
fn perfs_own_topdown_metrics_need_no_other_policy() {
    let report = read_text(GUEST.passed("topdown").file("level1"));
    assert!(report.contains("40.0;%  tma_retiring"), "{report}");
    assert!(report.contains("33.3;%  tma_backend_bound"), "{report}");
    assert_eq!(GUEST.total("faults.refused"), 0);
}

#[test]
fn context_switches_reuse_host_events() {
    // The cases have ten different events, and each event may be opened again by a later case.
    assert!(GUEST.total("host_events") <= 30, "{}", GUEST.stats());
    for fault in ["lost", "crowded", "rationed", "failed", "denied"] {
        assert_eq!(GUEST.total(&format!("faults.{fault}")), 0, "{fault}");
    }
    GUEST.assert_clean_log();
}

/// An Ice Lake under a Sapphire Rapids guest, which counts no instruction.
static FAULTY: Suite = Suite::new("hardware-faults", |plan| {
    let stat = |event| format!("perf stat -x ';' -e {event} hot 1");
    let during = |order, event| {
        let stat = stat(event);
        format!("scripted order {order}; {stat}; scripted order 0; {stat}")
    };
    let host = ScriptedHost {
        cpu: [0, 6, 0x6a],
        script: "instructions=0,vmrun=1",
        ..ScriptedHost::default()
    };
    plan.host(host)
        .options(["--model", "spr", "--events", "default,r02d1"])
        .workloads(["hot", "rdpmc", "scripted"])
        .case("reads-zero", stat("r01d1:u,r02d1:u,r11c4:u"))
        .case("mediated", during(1, "branches:u"))
        .case("failed", during(2, "branch-misses:u"))
        .case(
            "rdpmc",
            "perf stat -x ';' -e instructions:u,instructions:k rdpmc",
        )
});

/// Asserts that the statistics have `fault`, and that one line of the log has `cure`.
#[track_caller]
fn assert_reported(fault: &str, cure: &str) {
    assert_ne!(FAULTY.total(&format!("faults.{fault}")), 0);
    let log = FAULTY.host_log();
    assert_eq!(log.matches(cure).count(), 1, "{log}");
}

/// Asserts that `event` read zero during the fault, and counted again after it.
#[track_caller]
fn assert_recovers(case: &str, event: &str) {
    let counts = FAULTY.passed(case).stat().counts(event);
    assert!(matches!(counts[..], [0, (1_000_000..)]), "{counts:?}");
}

#[test]
#[ignore = "long"]
fn a_refused_event_names_the_option_that_allows_it() {
    assert_eq!(FAULTY.passed("reads-zero").stat().count("r01d1:u"), 0);
    assert_reported("refused", "--events default,r01d1");
}

#[test]
#[ignore = "long"]
fn another_models_event_is_not_passed_on() {
    assert_eq!(FAULTY.passed("reads-zero").stat().count("r02d1:u"), 0);
    assert_reported("untranslated", "r02d1 reads 0, as this host has no equal");
}

#[test]
#[ignore = "long"]
fn the_default_policy_lets_rr_count_conditional_branches() {
    assert_ne!(FAULTY.passed("reads-zero").stat().count("r11c4:u"), 0);
}

#[test]
#[ignore = "long"]
fn a_programs_rdpmcs_count_as_its_instructions() {
    let stat = FAULTY.passed("rdpmc").stat();
    // It completes 24, and repeats a reading that a context switch has split.
    assert!((24..30).contains(&stat.count("instructions:u")), "{stat:?}");
    FAULTY.assert_clean_log();
}

#[test]
#[ignore = "long"]
fn a_mediated_vm_stops_counting_only_while_it_runs() {
    assert_recovers("mediated", "branches:u");
    assert_reported("mediated", "enable_mediated_pmu=0");
}

#[test]
#[ignore = "long"]
fn an_event_that_failed_to_open_is_tried_again() {
    assert_recovers("failed", "branch-misses:u");
    assert_reported("failed", "limit on open files");
}

#[test]
#[ignore = "long"]
fn the_probe_says_what_each_host_lacks() {
    let script = r#"
        for script in metrics=0 vmrun=1 order=1; do
            SCRIPTED_HOST=$script vm-pmu probe --model spr --json >$script
        done
        umount /sys/bus/event_source/devices
        vm-pmu probe --model spr --json >none
    "#;
    let mut run = Run::preloadable("hardware-probe");
    ScriptedHost::default().enter(&mut run);
    run.args(["sh", "-ec", script]).output().success();
    for (host, default, field, text) in [
        (
            "metrics=0",
            "hardware",
            "/missing/topdown",
            "missed the work",
        ),
        (
            "vmrun=1",
            "hardware",
            "/notes",
            "is taken off its instructions\"",
        ),
        ("order=1", "clock", "/error", "enable_mediated_pmu=0"),
        ("none", "clock", "/error", "no PMU"),
    ] {
        let report: Value = serde_json::from_str(&read_text(run.dir().join(host))).unwrap();
        assert_eq!(report["counters"], default, "{host}: {report}");
        let found = report["sources"][0].pointer(field).map(Value::to_string);
        assert!(found.is_some_and(|f| f.contains(text)), "{host}: {report}");
    }
}
