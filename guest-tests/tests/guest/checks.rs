// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Judgements of a profile that more than one topic needs.

use vm_pmu_guest_tests::{Branch, Program, Recording, Sample, execution, is_kernel, share};

/// The depth of the LBR.
pub const FULL_STACK: usize = 32;

/// The functions in which `hot` spends its time.
pub const HOT_LOOPS: &[&str] = &["three_quarters", "one_quarter"];

/// Arguments of `hot` for profiles with branches.
///
/// In the emulated host the device may leave 100 ms between such samples. Each call of a function
/// must outlast that, or chance would decide the shares.
pub const ROUNDS_FOR_RANKING: &str = "2 20000000";
pub const ROUNDS_FOR_SHARES: &str = "4 30000000";

/// Asserts that a profile of `hot`, with a fixed period, is within 8 points of 75% and 25%.
#[track_caller]
pub fn assert_hot_shares(recording: &Recording) {
    for kind in ["THROTTLE", "LOST"] {
        assert_eq!(recording.count_records(kind), 0, "{kind} records");
    }
    let samples = recording.samples();
    assert!(samples.len() >= 40, "only {} samples", samples.len());
    for (function, expected) in [("three_quarters", 75.0), ("one_quarter", 25.0)] {
        let share = share(&samples, function);
        println!("{function}: {share:.1}% of {} samples", samples.len());
        assert!((share - expected).abs() <= 8.0, "expected {expected}%");
    }
}

/// Asserts that a profile of `hot` finds both its functions, in the right order.
#[track_caller]
pub fn assert_hot_ranking(samples: &[Sample]) {
    let [first, second] = ["three_quarters", "one_quarter"].map(|name| share(samples, name));
    assert!(
        samples.len() >= 10 && first > second && second > 0.0,
        "{first:.1}% and {second:.1}% of {} samples",
        samples.len()
    );
}

/// Asserts that a profile of `mixed` is within `points` of its shares of instructions.
#[track_caller]
pub fn assert_mixed_shares(samples: &[Sample], points: f64) {
    let (program, steps) = (Program::workload("mixed"), execution("mixed", &[]));
    let starts = ["tight", "straight", "branchy"].map(|name| (name, program.symbol(name)));
    for (index, (name, start)) in starts.into_iter().enumerate() {
        let end = starts.get(index + 1).map_or(u64::MAX, |next| next.1);
        let inside = steps.iter().filter(|step| (start..end).contains(&step.ip));
        let exact = 100.0 * inside.count() as f64 / steps.len() as f64;
        let sampled = share(samples, name);
        println!(
            "{name}: {sampled:.1}% for {exact:.1}%, of {} samples",
            samples.len()
        );
        assert!((sampled - exact).abs() < points);
    }
}

/// Asserts that each sample in user space is at an instruction of the program.
#[track_caller]
pub fn assert_real_ips(program: &Program, samples: &[Sample]) {
    assert!(!samples.is_empty(), "no samples");
    for sample in samples.iter().filter(|sample| !is_kernel(sample.ip)) {
        assert!(program.instruction(sample.ip).is_some(), "{sample:x?}");
    }
}

/// The stacks of the samples in `functions`. Code that runs only once gets short ones.
pub fn stacks_in(recording: &Recording, functions: &[&str]) -> Vec<Vec<Branch>> {
    let samples = recording
        .samples()
        .into_iter()
        .zip(recording.branch_stacks());
    let inside = samples.filter(|(sample, _)| functions.contains(&&*sample.symbol));
    inside.map(|(_, stack)| stack).collect()
}

/// Asserts that all stacks of a profile of `hot` are true, and that those in its loops are full.
#[track_caller]
pub fn assert_hot_stacks(recording: &Recording) {
    let program = Program::workload("hot");
    for stack in recording.branch_stacks() {
        program.check_stack(&stack).unwrap();
    }
    assert_true_stacks(&program, &stacks_in(recording, HOT_LOOPS));
}

/// Asserts that all branches are real and join up, and that 90% of the stacks are full.
#[track_caller]
pub fn assert_true_stacks(program: &Program, stacks: &[Vec<Branch>]) {
    assert_true_stacks_of(FULL_STACK, program, stacks);
}

/// The same, for an LBR of another depth.
#[track_caller]
pub fn assert_true_stacks_of(depth: usize, program: &Program, stacks: &[Vec<Branch>]) {
    assert!(!stacks.is_empty(), "no samples");
    for (index, stack) in stacks.iter().enumerate() {
        if let Err(error) = program.check_stack(stack) {
            let entries: Vec<_> = stack.iter().map(|entry| (entry.from, entry.to)).collect();
            panic!("sample {index}: {error}\n{entries:x?}");
        }
    }
    let full = stacks.iter().filter(|s| s.len() == depth).count();
    println!("{full} of {} stacks are full", stacks.len());
    assert!(full * 10 >= stacks.len() * 9, "too few full stacks");
}
