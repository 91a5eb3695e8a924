// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Precise samples: data addresses, registers and large PEBS, and their AMD equivalents.

use std::collections::BTreeSet;

use vm_pmu_guest_tests::{Counts, Plan, Program, Suite, execution, hex, is_kernel};

use crate::branches::assert_true_call_stacks;
use crate::checks::{assert_hot_ranking, assert_real_ips, assert_true_stacks_of};
use crate::models::{RECORD, SPR_CLOCK, UNDISTURBED, ZEN4_CLOCK, on_guests};

const REPORT: &str = "perf mem report --stdio -s symbol,symbol_daddr";
const QUICK: &str = "-B -N --no-bpf-event";

pub fn memory(plan: Plan) -> Plan {
    plan.workloads(["fields"])
        .options(["--force-mem-loads"])
        .case(
            "mem",
            format!("perf mem record {QUICK} fields 60000000 && {REPORT}"),
        )
}

pub fn memory_exactly(plan: Plan) -> Plan {
    plan.workloads(["fields"])
        .options(["--force-mem-loads"])
        .case(
            "mem",
            format!("perf mem record {QUICK} -c 101 fields 3000 && {REPORT}"),
        )
}

pub fn sharing(plan: Plan) -> Plan {
    let report = "perf c2c report --stdio --show-all";
    plan.case(
        "c2c",
        format!("perf c2c record {QUICK} fields 40000000 2 && {report}"),
    )
}

pub fn registers(plan: Plan) -> Plan {
    let event = "-e cycles:pp --intr-regs=ax,r15,xmm0";
    plan.workloads(["planted"])
        .case("registers", format!("{RECORD} {event} planted"))
}

const AMD_EVENTS: [(&str, &str); 4] = [
    ("default", ""),
    ("branches", "-e cycles:u -b"),
    ("precise", "-e cycles:p"),
    ("ibs", "-e ibs_op//"),
];

pub fn on_amd(plan: Plan) -> Plan {
    let plan = plan
        .workloads(["hot"])
        .case("stat", "perf stat -x ';' hot 2");
    AMD_EVENTS.iter().fold(plan, |plan, (name, event)| {
        plan.case(*name, format!("{RECORD} {event} -c 4000000 hot 10"))
    })
}

/// The data addresses of a case's samples in `touch`, by thread.
fn touched(guest: &Suite, case: &str) -> BTreeSet<(u64, String)> {
    let lines = guest.passed(case).recording().fields("tid,addr,ip,sym");
    let access = |line: &String| {
        let words: Vec<_> = line.split_whitespace().collect();
        (words.last() == Some(&"touch")).then(|| (hex(words[1]), words[0].to_owned()))
    };
    // IBS also samples instructions that access no memory.
    lines
        .iter()
        .filter_map(access)
        .filter(|(address, _)| *address != 0)
        .collect()
}

on_guests!(addresses_fall_on_exactly_the_touched_fields, [ZEN4_CLOCK], long: [SPR_CLOCK, SRF_EXACT, ICX_CLOCK, GNR_CLOCK]);

fn addresses_fall_on_exactly_the_touched_fields(guest: &Suite) {
    let program = Program::workload("fields");
    // The function also loads its number of rounds, once.
    let [record, rounds] = ["record", "rounds"].map(|name| program.symbol(name));
    let addresses: Vec<_> = touched(guest, "mem")
        .into_iter()
        .map(|(address, _)| address)
        .filter(|address| *address != rounds)
        .collect();
    assert_eq!(addresses, [8, 72, 136].map(|offset| record + offset));
    let report = guest.passed("mem").stdout_text();
    assert!(report.contains("record+0x8"), "{report}");
}

#[test]
#[ignore = "long"]
fn c2c_lists_the_line_that_two_threads_store_to() {
    let shared = Program::workload("fields").symbol("shared");
    let mut stores = touched(&SPR_CLOCK, "c2c");
    stores.retain(|(address, _)| (shared..shared + 64).contains(address));
    let [(first, one), (second, other)] = &Vec::from_iter(stores)[..] else {
        panic!("the threads did not each store to one word");
    };
    assert_eq!((*first, *second), (shared, shared + 8));
    assert_ne!(one, other);
    let report = SPR_CLOCK.passed("c2c").stdout_text();
    let lists = |line: &str| {
        let address = line
            .split_whitespace()
            .nth(1)
            .and_then(|word| word.strip_prefix("0x"));
        address.is_some_and(|address| hex(address) == shared)
    };
    assert!(report.lines().any(lists), "{report}");
}

on_guests!(registers_hold_what_the_program_planted, long: [SPR_CLOCK, ICX_CLOCK, GNR_CLOCK]);

fn registers_hold_what_the_program_planted(guest: &Suite) {
    let program = Program::workload("planted");
    let known = |name: &str| program.symbol(&format!("known_{name}"));
    let expected = [
        format!("AX:{:#x}", known("ax")),
        format!("R15:{:#x}", known("r15")),
        format!("XMM0:{:#x}", known("xmm0_low")),
        format!("XMM0:{:#x}", known("xmm0_high")),
    ];
    let mut lines = guest.passed("registers").recording().fields("ip,sym,iregs");
    lines.retain(|line| line.contains(" planted "));
    assert!(lines.len() >= 5, "{lines:?}");
    for line in lines {
        let registers: Vec<_> = line.split_whitespace().skip(3).collect();
        assert_eq!(registers, expected, "{line}");
    }
}

/// Nothing else runs in this guest, so that its PMIs are all these profiles'.
static LARGE: Suite = Suite::new("large-pebs", |plan| {
    let record = format!("{RECORD} --per-thread -e instructions:upp");
    plan.options(["--counters", "exact"])
        .workloads(["count_mix", "call_chain", "sampled_total", "unswitched"])
        .case("records", format!("{UNDISTURBED} {record} -c 3 count_mix"))
        // --call-graph lbr also asks for the kernel's call chain, and so gets a PMI for each record.
        .case("chains", format!("{record} -c 211 -j stack,u call_chain"))
        .case("total", format!("{UNDISTURBED} sampled_total count_mix"))
});

#[test]
#[ignore = "long"]
fn large_pebs_loses_nothing_and_seldom_interrupts() {
    let history = execution("count_mix", &[]);
    let samples = LARGE.passed("records").recording().samples();
    let expected = history.iter().skip(2).step_by(3).map(|step| step.ip);
    assert!(samples.iter().map(|sample| sample.ip).eq(expected));
    let total = LARGE.passed("total").stdout_text().trim().parse();
    assert_eq!(total, Ok(Counts::known("count_mix").instructions));

    let (records, pmis) = (LARGE.total("samples"), LARGE.total("pmis"));
    println!("{records} records, {pmis} PMIs");
    assert!((1..=records / 50).contains(&pmis));
    assert_eq!(LARGE.total("dropped"), 0);
}

#[test]
#[ignore = "long"]
fn large_pebs_carries_call_stacks() {
    let recording = LARGE.passed("chains").recording();
    assert_true_call_stacks(&recording, 0);
    assert!(LARGE.total("pmis") * 20 < recording.samples().len() as u64);
}

#[test]
fn amd_counts_and_samples_with_the_clock() {
    let program = Program::workload("hot");
    assert!(ZEN4_CLOCK.passed("stat").stat().count("cycles") > 0);
    for (name, _) in AMD_EVENTS {
        let recording = ZEN4_CLOCK.passed(name).recording();
        let mut samples = recording.samples();
        assert_real_ips(&program, &samples);
        samples.retain(|sample| !is_kernel(sample.ip));
        assert_hot_ranking(&samples);
        if ["precise", "ibs"].contains(&name) {
            assert_eq!(
                recording.count_exact_samples(),
                recording.count_records("SAMPLE")
            );
        }
    }
    let stacks = ZEN4_CLOCK.passed("branches").recording().branch_stacks();
    assert_true_stacks_of(16, &program, &stacks);
}
