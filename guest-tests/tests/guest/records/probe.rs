// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the probe makes of right and wrong records.

use serde_json::Value;
use vm_pmu_guest_tests::{Run, ScriptedHost, read_text};

use super::script::*;

/// Probes once with each argument as the script.
const PROBES: &str = r#"
    for script; do
        SCRIPTED_RECORDS=$script vm-pmu probe --model spr --json >report-$((number += 1))
    done
"#;

const WRONG_IP: &str = "is not used: it gets a guest's instruction addresses wrong";
const ONLY_HOST: &str = "is not used: it records only the host";
const NOTHING: &str = "is not used: it records nothing while a guest runs";

/// The notes on IBS, PEBS and the LBR, and the features that only records back.
type Verdict = ([&'static str; 3], &'static [&'static str]);

fn hosts() -> Vec<(String, Verdict)> {
    let tagged = |misc, ip, address, data3| proof("ibs", ibs(misc, ZEN4, ip, address, [0, data3]));
    let precise = |misc, ip, address, source, planted| {
        proof("pebs", pebs(misc, ip, address, source, planted))
    };
    let plain = |misc, stack: &[_], missed| {
        proof("lbr", with_branches(lbr(misc, PROBE_LOAD), stack, missed))
    };
    let (ip, data, planted, stack) = (PROBE_LOAD, PROBE_DATA, PROBE_PLANTED, PROBE_LOOP.repeat(4));
    let right: Verdict = (
        [
            "addresses, data addresses, levels and latencies",
            "addresses, data addresses, levels and latencies, registers, branches, \
             mispredictions, branch cycles",
            "instruction addresses, branches, mispredictions, branch cycles",
        ],
        &["memory-levels", "lbr-mispredict", "lbr-cycles"],
    );
    vec![
        (right_ibs() + &right_pebs() + &right_lbr(), right),
        ("ibs \npebs \nlbr \n".into(), ([NOTHING; 3], &[])),
        (
            tagged(GUEST, HOST_KERNEL, data, LOAD)
                + &precise(HOST, HOST_USER, HOST_USER, L1_HIT, 8)
                + &plain(HOST, &stack, |_| false),
            ([ONLY_HOST; 3], &[]),
        ),
        (
            tagged(GUEST, ip + 3, data, LOAD)
                + &precise(GUEST, HOST_USER, data, L1_HIT, planted)
                + &plain(GUEST, &[[HOST_USER; 2]; 8], |_| false),
            ([WRONG_IP, WRONG_IP, "a guest's branches wrong"], &[]),
        ),
        (
            tagged(GUEST, ip, HOST_USER, LOAD)
                + &precise(GUEST, ip, data, REMOTE_RAM, HOST_USER)
                + &plain(GUEST, &stack, |_| true),
            (
                [
                    "gives ring 3's instruction addresses",
                    "instruction addresses, data addresses",
                    "instruction addresses, branches, branch cycles",
                ],
                &["lbr-cycles"],
            ),
        ),
    ]
}

#[test]
#[ignore = "long"]
fn the_probe_trusts_only_the_fields_that_come_out_right() {
    let mut run = Run::preloadable("records-probe");
    host(ScriptedHost::default(), "").enter(&mut run);
    run.args(["sh", "-ec", PROBES, "sh"]);
    run.args(hosts().iter().map(|host| &host.0));
    run.output().success();
    for (number, (_, (endings, backed))) in (1..).zip(hosts()) {
        let report = read_text(run.dir().join(format!("report-{number}")));
        let report: Value = serde_json::from_str(&report).unwrap();
        let source = &report["sources"][0];
        let notes = source["notes"].as_array().unwrap();
        for (sampler, ending) in ["IBS", "PEBS", "LBR"].into_iter().zip(endings) {
            let start = format!("the host's {sampler} ");
            let mut notes = notes.iter().filter_map(Value::as_str);
            let found = notes.any(|note| note.starts_with(&start) && note.ends_with(ending));
            assert!(found, "host {number}, {sampler}: {source}");
        }
        for feature in ["memory-levels", "lbr-mispredict", "lbr-cycles"] {
            let offered = source["missing"][feature].is_null();
            assert_eq!(offered, backed.contains(&feature), "{number}: {source}");
        }
    }
}
