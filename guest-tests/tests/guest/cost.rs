// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Profiling takes few exits, and neither looking ahead nor bursts change a result.

use vm_pmu_guest_tests::{
    ALL_EXITS, Measurement, Plan, Program, Suite, TEXT_PROGRAMS, TEXTS, measure_programs, tsc_hz,
};

use crate::checks::assert_mixed_shares;
use crate::models::UNDISTURBED;

/// About 100 KB of text keeps each program busy for a tenth of a second in the emulated host.
const SAMPLED_BYTES: Option<usize> = Some(120_000);
/// A program that runs for a second, and is seldom switched out.
const STEADY: &str = "measure run skew 1000000";
const SAMPLES: &[&str] = &["samples"];

fn guest(plan: Plan, counters: &str) -> Plan {
    plan.options(["--counters", counters, "--cpus", "1", "--copy", TEXTS])
        .workloads(["measure", "mixed", "skew", "unswitched"])
}

fn traced(plan: Plan) -> Plan {
    guest(plan, "exact").options(["--no-translator"])
}

static CLOCK: Suite = Suite::new("cheap-clock", |plan| {
    let record = |event: &str| {
        let profiler = format!("perf record -qBN -e {event} -c {} --", tsc_hz() / 500);
        measure_programs(&profiler, SAMPLED_BYTES)
    };
    guest(plan, "clock")
        .case("plain", record("cycles"))
        .case("precise", record("cycles:uP"))
        .case("branches", record("cycles:uP -b"))
        .case("registers", format!("perf record -qBN -e cycles:u -j any,u -c {} {STEADY}", tsc_hz() / 100))
        .case("ticks", format!("perf record -qBN -F 20 {STEADY}"))
        .case(
            "too-fast",
            "perf record -qBN -e cycles:u -c 100000 perf stat -x ';' -e cycles:u measure run skew 500000",
        )
        .case("idle", "sleep 2; measure idle sleep 1")
});

/// Adds a case for each of `programs`, which samples it densely at addresses that never change.
/// A context switch would empty the branch stack.
fn repeatable(plan: Plan, programs: &[&str], bytes: usize) -> Plan {
    let chosen = TEXT_PROGRAMS
        .into_iter()
        .filter(|(name, ..)| programs.contains(name));
    chosen.fold(plan, |plan, (name, arguments, _)| {
        let script = format!(
            "echo 0 >/proc/sys/kernel/randomize_va_space
             head -c {bytes} {TEXTS}/Apache-2.0 >text
             {UNDISTURBED} perf record -qBN -d -b -e instructions/period=499/upp \
                 -e cpu/event=0xd0,umask=0x81,period=211/upp \
                 -e cpu/event=0xd0,umask=0x82,period=211/upp \
                 -e branches/period=211/upp -- env -i /bin/busybox {name} {arguments} text"
        );
        plan.case(name, script)
    })
}

/// The programs that start quickly enough to be stepped in every run of the tests.
const QUICK: &[&str] = &["sort"];
const SLOW: &[&str] = &["awk", "gzip", "bzip2"];

static EXACT: Suite = Suite::new("cheap-exact", |plan| {
    // Other tasks wake by the wall clock, so a slow host would have more exits for their switches.
    let profiler = format!("{UNDISTURBED} perf stat -e instructions:u --");
    let count = measure_programs(&profiler, Some(2000));
    repeatable(traced(plan), QUICK, 200)
        .case("count", count)
        .case(
            "mixed",
            "perf record -q -e instructions:upp -b -c 797 mixed",
        )
});

const NO_INTERPRETER: [&str; 2] = ["--no-look-ahead", "--no-bursts"];

static STEPPED: Suite = Suite::new("cheap-stepped", |plan| {
    repeatable(traced(plan).options(NO_INTERPRETER), QUICK, 200)
});

static EXACT_SLOW: Suite = Suite::new("cheap-exact-slow", |plan| {
    repeatable(traced(plan), SLOW, 200)
});

static STEPPED_SLOW: Suite = Suite::new("cheap-stepped-slow", |plan| {
    repeatable(traced(plan).options(NO_INTERPRETER), SLOW, 200).timeouts(1500, 3000)
});

static COPIED: Suite = Suite::new("cheap-copied", |plan| {
    repeatable(guest(plan, "exact"), &[QUICK, SLOW].concat(), 200)
});

static RACING: Suite = Suite::new("cheap-racing", |plan| {
    let script = "head -c 4096 /dev/zero >shared
        taskset 1 race writer 0<>shared &
        taskset 2 perf stat -x ';' -e instructions:u race 0<>shared";
    plan.options(["--counters", "exact", "--cpus", "2", "--no-translator"])
        .workloads(["race"])
        .case("race", script)
});

#[track_caller]
fn measured(suite: &Suite, case: &str) -> Vec<Measurement> {
    let runs = Measurement::parse(&suite.passed(case).stdout_text());
    assert_eq!(runs.len(), TEXT_PROGRAMS.len());
    runs
}

/// The ratio over all four programs, as each has too few samples for a mean of its own.
#[track_caller]
fn overall(case: &str, names: &[&str], per: &[&str]) -> f64 {
    let runs = measured(&CLOCK, case);
    let sum = |names| runs.iter().map(|run| run.total(names)).sum::<f64>();
    assert!(sum(per) >= 10.0, "{runs:?}");
    sum(names) / sum(per)
}

#[test]
fn a_branch_stack_takes_few_debug_exits() {
    let exits = overall("branches", &["exits.debug"], SAMPLES);
    assert!(exits <= 4.0, "{exits}");
}

#[test]
fn a_precise_sample_takes_about_one_debug_exit() {
    let exits = overall("precise", &["exits.debug"], SAMPLES);
    assert!(exits <= 1.5, "{exits}");
}

#[test]
fn the_hundred_registers_of_a_branch_stack_take_few_exits() {
    let run = &Measurement::parse(&CLOCK.passed("registers").stdout_text())[0];
    assert!(
        run.ratio(&["exits.msr", "exits.rdpmc"], SAMPLES) <= 10.0,
        "{run:?}"
    );
}

#[test]
fn a_timer_tick_takes_one_exit() {
    let run = &Measurement::parse(&CLOCK.passed("ticks").stdout_text())[0];
    // A tick has eight traps. The others are for samples and context switches.
    let saved = run.ratio(&["traps_in_bursts"], &["exits.msr", "exits.rdpmc"]);
    assert!(saved >= 4.0, "{run:?}");
}

#[test]
fn a_plain_sample_takes_one_kick() {
    // The adapter's own looks go by the wall clock, so a busy host has more of them to a sample.
    let seconds: f64 = measured(&CLOCK, "plain")
        .iter()
        .map(Measurement::seconds)
        .sum();
    let total = |name| {
        (measured(&CLOCK, "plain").iter())
            .map(|run| run.total(&[name]))
            .sum::<f64>()
    };
    let (exits, samples) = (total("exits.kick") + total("exits.debug"), total("samples"));
    assert!(
        exits <= 1.2 * samples + seconds / 0.025,
        "{exits} for {samples} in {seconds} s"
    );
}

#[test]
fn each_period_is_a_sample_or_is_counted_as_dropped() {
    let case = CLOCK.passed("too-fast");
    let run = &Measurement::parse(&case.stdout_text())[0];
    let periods = case.stat().count("cycles:u") as f64 / 100_000.0;
    let accounted = run.total(&["samples", "dropped"]);
    assert!(
        (accounted / periods - 1.0).abs() < 0.15,
        "{periods}: {run:?}"
    );
    assert!(run.total(&["dropped"]) > 0.0, "{run:?}");
}

#[test]
fn a_guest_that_has_stopped_profiling_takes_no_exit() {
    let idle = &Measurement::parse(&CLOCK.passed("idle").stdout_text())[0];
    assert_eq!(idle.total(ALL_EXITS), 0.0, "{idle:?}");
}

#[test]
#[ignore = "long"]
fn forecasts_hold() {
    let rejected = overall("branches", &["forecasts_rejected"], &["forecasts"]);
    assert!(rejected < 0.01, "{rejected}");
    for run in measured(&EXACT, "count") {
        assert_eq!(
            run.total(&["forecasts_rejected", "traces_lost"]),
            0.0,
            "{run:?}"
        );
    }
}

#[test]
#[ignore = "long"]
fn exact_counts_many_instructions_for_each_exit() {
    for run in measured(&EXACT, "count") {
        assert!(
            run.ratio(&["instructions_traced"], ALL_EXITS) >= 100.0,
            "{run:?}"
        );
    }
}

#[track_caller]
fn assert_same_samples(ahead: &Suite, stepped: &Suite, programs: &[&str], only_ahead: &[&str]) {
    for name in programs {
        let [ahead, stepped] = [ahead, stepped].map(|suite| {
            let mut samples = suite
                .passed(name)
                .recording()
                .fields("event,ip,addr,brstack");
            // Records of several events that share a buffer have no order between them.
            samples.sort_by_key(|sample| sample.split_whitespace().next().map(str::to_owned));
            samples
        });
        assert!(stepped.len() > 100, "{name}: {} samples", stepped.len());
        assert_eq!(ahead.len(), stepped.len(), "{name}");
        for (ahead, stepped) in ahead.iter().zip(&stepped) {
            assert_eq!(ahead, stepped, "{name}");
        }
    }
    for total in only_ahead {
        assert!(ahead.total(total) > 0 && stepped.total(total) == 0);
    }
}

const INTERPRETED: &[&str] = &["forecasts", "traps_in_bursts"];

#[test]
#[ignore = "long"]
fn the_translator_and_the_tracer_give_the_same_samples() {
    for (traced, programs) in [(&EXACT, QUICK), (&EXACT_SLOW, SLOW)] {
        assert_same_samples(&COPIED, traced, programs, &["instructions_in_copies"]);
    }
}

#[test]
#[ignore = "long"]
fn looking_ahead_and_stepping_agree() {
    assert_same_samples(&EXACT, &STEPPED, QUICK, INTERPRETED);
}

#[test]
#[ignore = "long"]
fn looking_ahead_and_stepping_agree_on_the_other_programs() {
    assert_same_samples(&EXACT_SLOW, &STEPPED_SLOW, SLOW, INTERPRETED);
}

#[test]
#[ignore = "long"]
fn samples_are_unbiased() {
    let samples = EXACT.passed("mixed").recording().samples();
    assert_mixed_shares(&samples, 3.0);
}

#[test]
#[ignore = "long"]
fn a_race_leaves_an_exact_count_true_or_is_reported() {
    let case = RACING.passed("race");
    let longer = u64::from_le_bytes(case.stdout[..].try_into().unwrap());
    let truth = Program::workload("race").symbol("known_fixed") + 2 * longer;
    let count = case.stat().count("instructions:u");
    if RACING.total("traces_lost") == 0 {
        assert_eq!(count, truth);
    } else {
        assert!(count < truth, "{count} of {truth}");
        assert!(RACING.host_log().contains("counts are too low"));
    }
}
