// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A host whose PEBS and LBR record its guests.

use vm_pmu_guest_tests::{Program, ScriptedHost, Suite, is_kernel};

use super::script::*;
use super::{LINES, assert_nothing_of_the_host, by_line};

const PLANTED: u64 = 0x7e57_0000;

/// The addresses of `load`, `forth`, `count` and `back`.
fn labels() -> [u64; 4] {
    let program = Program::workload("loads");
    ["load", "forth", "count", "back"].map(|name| program.symbol(name))
}

/// Six branches of the guest's that lead to `ip`, and before them two of the VMM's.
fn arriving_at(record: String, ip: u64) -> String {
    let [load, forth, count, back] = labels();
    let mut stack = [[back, load], [forth, count]].repeat(3);
    stack.rotate_left(usize::from(ip >= count));
    stack.extend([[HOST_USER, HOST_USER + 9], [HOST_KERNEL, HOST_USER]]);
    with_branches(record, &stack, |age| age == 1)
}

static GUEST_OF_INTEL: Suite = Suite::new("records-intel", |plan| {
    let load = labels()[0];
    let precise = [
        arriving_at(pebs(GUEST, load, LINES, REMOTE_RAM, PLANTED), load),
        // The VMM's own load, whose interrupt landed in the guest.
        pebs(GUEST, HOST_USER, HOST_USER, L1_HIT, HOST_USER),
    ];
    let plain = labels().map(|ip| arriving_at(lbr(GUEST, ip), ip));
    let script = format!(
        "{}{}pebs {}\nlbr {}\n",
        right_pebs(),
        right_lbr(),
        precise.join(";"),
        plain.join(";")
    );
    let record = |options| format!("perf record {options} -c 30000000 loads");
    plan.host(host(ScriptedHost::default(), &script))
        .options(["--model", "spr", "--events", "default,r20d1"])
        .workloads(["loads"])
        .case(
            "miss",
            record("-e r20d1:upp -d -W --intr-regs=r15 -j any,u"),
        )
        .case("xmm", record("-e r20d1:upp -d --intr-regs=xmm0"))
        .case("branches", record("-e cycles:u -j any,u"))
});

/// Asserts that several stacks are the script's, and that no other claims a measurement.
fn assert_scripted_stacks(case: &str) {
    let case = GUEST_OF_INTEL.passed(case);
    let (recording, program) = (case.recording(), Program::workload("loads"));
    let mut scripted = 0;
    for (sample, stack) in recording.samples().iter().zip(recording.branch_stacks()) {
        let flags = String::from_iter(stack.iter().map(|branch| branch.prediction));
        if stack.iter().any(|branch| branch.cycles != 0) {
            assert!(stack.iter().all(|branch| branch.cycles == 7), "{stack:?}");
            assert_eq!(flags, "PMPPPP");
            // An interrupt that was already on its way makes a PMI skid into the kernel.
            let arrived = (stack[0].to..stack[0].to + 4).contains(&sample.ip);
            assert!(arrived || is_kernel(sample.ip), "{sample:x?}");
            program.check_stack(&stack).unwrap();
            scripted += usize::from(arrived);
        } else {
            assert!(!flags.contains('M'), "{stack:?}");
        }
    }
    assert!(scripted >= 3, "{scripted} of {:?}", recording.samples());
    assert_nothing_of_the_host(&case);
}

#[test]
fn a_precise_miss_gets_every_field_of_its_record() {
    let recording = GUEST_OF_INTEL.passed("miss").recording();
    let lines = by_line(&recording, "weight,ip,iregs");
    let end = format!(" 200 {:x} ABI:2 R15:{:#x}", labels()[0], PLANTED + 15);
    assert!(lines[&0].iter().all(|l| l.ends_with(&end)), "{lines:?}");
    assert_scripted_stacks("miss");
}

#[test]
fn a_miss_that_no_record_can_serve_gets_no_data_address() {
    let addresses = GUEST_OF_INTEL.passed("xmm").recording().fields("addr");
    assert!(addresses.len() >= 3, "{addresses:?}");
    assert!(addresses.iter().all(|a| a == "0"), "{addresses:?}");
}

#[test]
fn an_interrupt_gets_the_hosts_branches_to_its_own_address() {
    assert_scripted_stacks("branches");
}
