// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a workload really executes, according to Valgrind's lackey on the host.

use std::fs;
use std::process::Command;

use crate::command::stdout_of;
use crate::{BranchKind, Program, hex, read_text, workload};

/// The events of a whole run in ring 3. `workloads/known.h` defines them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Retired instructions.
    pub instructions: u64,
    /// SYSCALL instructions.
    pub syscalls: u64,
    /// Near branches, taken or not.
    pub branches: u64,
    /// Conditional branches, taken or not.
    pub conditional: u64,
    /// Taken near branches.
    pub taken: u64,
    /// Near calls.
    pub calls: u64,
    /// Near returns.
    pub returns: u64,
    /// Instructions that load.
    pub loads: u64,
    /// Instructions that store.
    pub stores: u64,
}

impl Counts {
    /// The counts that a workload in assembly declares.
    #[track_caller]
    pub fn known(workload: &str) -> Self {
        let program = Program::workload(workload);
        let known = |event| program.symbol(&format!("known_{event}"));
        Self {
            instructions: known("instructions"),
            syscalls: known("syscalls"),
            branches: known("branches"),
            conditional: known("conditional"),
            taken: known("taken"),
            calls: known("calls"),
            returns: known("returns"),
            loads: known("loads"),
            stores: known("stores"),
        }
    }

    /// The counts of these steps.
    pub fn of(steps: &[Step]) -> Self {
        use BranchKind::{Call, Conditional, IndirectCall, Return};
        let count = |test: fn(&Step) -> bool| steps.iter().filter(|step| test(step)).count() as u64;
        Self {
            instructions: count(|_| true),
            syscalls: count(|step| step.is_syscall),
            branches: count(|step| step.kind.is_some()),
            conditional: count(|step| step.kind == Some(Conditional)),
            taken: count(|step| step.taken_to.is_some()),
            calls: count(|step| matches!(step.kind, Some(Call | IndirectCall))),
            returns: count(|step| step.kind == Some(Return)),
            loads: count(|step| step.load.is_some()),
            stores: count(|step| step.store.is_some()),
        }
    }
}

/// One retired instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// Its address.
    pub ip: u64,
    /// Its kind, if it is a near branch.
    pub kind: Option<BranchKind>,
    /// Its target, if it is a taken near branch.
    pub taken_to: Option<u64>,
    /// Whether it is SYSCALL.
    pub is_syscall: bool,
    /// The first address that it loaded from. Stack addresses differ from a native run's.
    pub load: Option<u64>,
    /// The first address that it stored to.
    pub store: Option<u64>,
}

/// Runs a workload in assembly, and returns its instructions in order, one process after another.
/// The trace ends at an `execve`.
#[track_caller]
pub fn execution(name: &str, args: &[&str]) -> Vec<Step> {
    let logs = tempfile::tempdir().unwrap();
    stdout_of(
        Command::new("valgrind")
            .current_dir(logs.path())
            .args(["--tool=lackey", "--trace-mem=yes", "--log-file=%p"])
            // Its optimiser would drop loads and merge branches.
            .args(["--vex-iropt-level=0", "--vex-guest-chase=no"])
            .arg(workload(name))
            .args(args),
    );
    let program = Program::workload(name);
    fs::read_dir(logs.path())
        .unwrap()
        .flat_map(|log| parse(&program, &read_text(log.unwrap().path())))
        .collect()
}

fn parse(program: &Program, log: &str) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    let mut fall_through = 0;
    for line in log.lines().filter(|line| !line.starts_with("==")) {
        let (access, operand) = line.split_at(2);
        let (address, size) = operand.trim().split_once(',').unwrap();
        let (access, address) = (access.trim(), hex(address));
        if access != "I" {
            // L is a load, S a store, and M both.
            let step = steps.last_mut().unwrap();
            step.load = step.load.or((access != "S").then_some(address));
            step.store = step.store.or((access != "L").then_some(address));
            continue;
        }
        let instruction = program.instruction(address).unwrap();
        if let Some(last) = steps.last_mut() {
            if last.ip == address && instruction.text.starts_with("rep") {
                continue;
            }
            let untaken = last.kind == Some(BranchKind::Conditional) && address == fall_through;
            last.taken_to = (last.kind.is_some() && !untaken).then_some(address);
        }
        fall_through = address + size.parse::<u64>().unwrap();
        steps.push(Step {
            ip: address,
            kind: instruction.kind,
            taken_to: None,
            is_syscall: instruction.text.starts_with("syscall"),
            load: None,
            store: None,
        });
    }
    steps
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn declared_counts_agree_with_lackey() {
        for name in [
            "count_loop",
            "count_mix",
            "count_syscalls",
            "count_faults",
            "count_signal",
            "count_fork",
            "count_threads",
            "count_rep",
            "count_in_memory",
            "branch_gaps",
            "call_chain",
        ] {
            assert_eq!(
                Counts::known(name),
                Counts::of(&execution(name, &[])),
                "{name}"
            );
        }
        let both_images = [
            execution("count_exec", &[]),
            execution("count_exec", &["again"]),
        ];
        assert_eq!(
            Counts::known("count_exec"),
            Counts::of(&both_images.concat())
        );
    }

    #[test]
    fn branch_kinds_takes_each_kind_often_and_irregularly() {
        use BranchKind::*;
        let steps = execution("branch_kinds", &[]);
        for kind in [Conditional, Jump, IndirectJump, Call, IndirectCall, Return] {
            let history: Vec<_> = steps
                .iter()
                .filter(|step| step.kind == Some(kind))
                .filter_map(|step| Some((step.ip, step.taken_to?)))
                .collect();
            assert!(history.len() > 200, "{kind:?}");
            let stacks: HashSet<_> = history.windows(32).collect();
            assert!(
                stacks.len() * 10 > history.windows(32).len() * 9,
                "{kind:?}"
            );
        }
    }
}
