// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The self-test's comparison of a guest with its host.

use vm_pmu_guest_tests::{Run, ScriptedHost};

/// A round of the self-test's loop has nine instructions and one branch. The cycles are wrong.
const FIGURES: &str = "vm-pmu.host=instructions:9000,branches:1000,cycles:3000,branch-misses:500,\
    interrupts:1000,counters:10,retiring:300,addresses:1000,counting:1000000000,sampling:1000000000";

#[test]
#[ignore = "long"]
fn each_figure_is_compared_with_the_hosts() {
    let cases = "host-counts,host-overflows,host-constraints,host-topdown,host-records,host-cost";
    let mut run = Run::new("selftest-host-figures");
    run.args(["selftest", "--model", "spr", "--counters", "exact"]);
    let output = run.args(["--case", cases, "--append", FIGURES]).output();
    for expected in [
        "not ok 1 - host-counts\n# in 1000 rounds: instructions 9000 (host 9000), branches 1000 \
         (host 1000), cycles 9000 (host 3000, too far apart)\n",
        "\nok 2 - host-overflows\n# in 1000 periods: interrupts 1000 (host 1000)\n",
        "\nok 3 - host-constraints\n# at once: counters 8 (host 10)\n",
        "\nok 4 - host-topdown # SKIP",
        "\nok 5 - host-records\n# right in 1000: addresses 1000 (host 1000)\n",
        "\nok 6 - host-cost\n# ticks for 1000 without perf: counting ",
    ] {
        assert!(output.stdout_text().contains(expected), "{output}");
    }
    assert_eq!(output.status, 1);
}

/// The scripted host opens only events that count a guest.
#[test]
#[ignore = "long"]
fn the_report_says_why_the_hosts_perf_gave_no_figure() {
    let mut run = Run::preloadable("selftest-host-report");
    ScriptedHost::default().enter(&mut run);
    run.args(["vm-pmu", "selftest", "--counters", "hardware"]);
    let output = run.args(["--case", "host-overflows"]).output();
    for expected in [
        "\nok 1 - host-overflows # SKIP",
        "source hardware, 8 general counters",
        "\n# note: the host's perf gives no interrupts: ",
        "\n# no lbr-call-stack: ",
    ] {
        assert!(
            output.success().stdout_text().contains(expected),
            "{output}"
        );
    }
}
