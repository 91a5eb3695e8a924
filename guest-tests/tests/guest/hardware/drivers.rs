// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The library's `real_pmu` tests, in guests whose Linux drives a PMU that counts exactly.

use vm_pmu_guest_tests::{Plan, Suite, build_library_tests};

/// Runs the tests that `filters` select, in one process so that it probes only once.
fn in_guest(plan: Plan, model: &str, cpus: &str, filters: &str) -> Plan {
    let tests = build_library_tests();
    let options = "--ignored --test-threads=1 --show-output";
    // `mem-loads` is the event that the source takes its records of loads from.
    plan.options(["--model", model, "--cpus", cpus])
        .options(["--counters", "exact", "--force-mem-loads", "--copy"])
        .options([&tests])
        .case(
            "tests",
            format!("VM_PMU_EXACT=1 {tests:?} {options} {filters}"),
        )
}

#[track_caller]
fn assert_passes(guest: &Suite, tests: usize) {
    let output = guest.passed("tests").stdout_text();
    assert!(output.contains(&format!("ok. {tests} passed")), "{output}");
    assert_eq!(guest.total("traces_lost"), 0);
}

macro_rules! drivers {
    ($($(#[$attribute:meta])* $name:ident: $model:ident, $cpus:literal, $filters:literal, $tests:literal;)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            static GUEST: Suite = Suite::new(concat!("drivers-", stringify!($name)), |plan| {
                in_guest(plan, stringify!($model), $cpus, $filters)
            });
            assert_passes(&GUEST, $tests);
        }
    )*};
}

drivers! {
    spr_briefly: spr, "1", "real_pmu::counts real_pmu::overflows a_pinned_rival intel_pebs", 10;
    #[ignore = "long"] icx: icx, "2", "::real_pmu:: --skip amd", 20;
    #[ignore = "long"] spr: spr, "2", "::real_pmu:: --skip amd", 20;
    #[ignore = "long"] srf: srf, "2", "::real_pmu:: --skip amd --skip slots", 19;
    #[ignore = "long"] zen4: zen4, "2", "::real_pmu:: --skip intel", 16;
}
