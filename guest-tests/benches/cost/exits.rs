// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The exits that a sample and a context switch take.

use vm_pmu_guest_tests::{ALL_EXITS, Measurement, Plan, Suite, measure_programs, tsc_hz};

use crate::ROUNDS;
use crate::guest::{cells, guest, rejected};
use crate::table::Table;

const SAMPLES: &[&str] = &["samples"];
const BRANCHES: (&str, &str) = ("branches", "-e cycles:u -j any,u");
const NAPS: u32 = 200;

/// Adds the rounds of each case, which has a name and the options of its `perf record`. Context
/// switches have their own row, so the programs run without.
fn sampling(plan: Plan, model: &str, cases: &[(&str, &str)]) -> Plan {
    let (mut plan, period) = (
        guest(plan, "clock")
            .options(["--model", model])
            .workloads(["unswitched"]),
        tsc_hz() / 100,
    );
    for round in 0..ROUNDS {
        for (name, options) in cases {
            let profiler =
                format!("perf record -qBN -o /tmp/perf.data {options} -c {period} -- unswitched");
            plan = plan.case(format!("{name}-{round}"), measure_programs(&profiler, None));
        }
    }
    plan
}

static ARCH_LBR: Suite = Suite::new("cost-srf", |plan| {
    let cases = [
        BRANCHES,
        ("plain", "-e cycles"),
        ("precise", "-e cycles:uP"),
    ];
    let naps = format!("perf stat -e cycles -o /dev/null measure naps naps {NAPS}");
    let plan = sampling(plan, "srf", &cases).workloads(["naps"]);
    (0..ROUNDS).fold(plan, |plan, round| {
        plan.case(format!("naps-{round}"), &naps)
    })
});
static LEGACY_LBR: Suite = Suite::new("cost-icx", |plan| sampling(plan, "icx", &[BRANCHES]));
static IBS: Suite = Suite::new("cost-zen4", |plan| {
    sampling(plan, "zen4", &[("precise", "-e cycles:p")])
});

pub fn report(table: &mut Table) {
    for (measure, suite, case) in [
        ("Exits for a sample of `cycles`", &ARCH_LBR, "plain"),
        ("Of `cycles:uP`, with PEBS", &ARCH_LBR, "precise"),
        ("Of `cycles:p`, with IBS", &IBS, "precise"),
        (
            "Of `cycles:u -j any,u`, with Arch LBR",
            &ARCH_LBR,
            "branches",
        ),
        ("The same with the legacy LBR", &LEGACY_LBR, "branches"),
    ] {
        table.row(
            measure,
            &cells(suite, case, |run| run.ratio(ALL_EXITS, SAMPLES)),
        );
    }
    table.row(
        "Forecasts rejected, %",
        &cells(&ARCH_LBR, "branches", rejected),
    );

    let switches = (0..ROUNDS).map(|round| {
        let output = ARCH_LBR.passed(&format!("naps-{round}")).stdout_text();
        Measurement::parse(&output)[0].total(ALL_EXITS) / f64::from(2 * NAPS)
    });
    table.row(
        "Exits as a counted process is switched in or out",
        &[switches.collect()],
    );
}
