// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A program's instructions and branches according to objdump, to judge profiles by.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::process::Command;

use crate::command::stdout_of;
use crate::{Branch, hex, is_kernel, workload};

/// What objdump may print before a mnemonic.
const PREFIXES: &[&str] = &["addr32", "bnd", "cs", "data16", "ds", "notrack", "repz"];

/// How an instruction transfers control.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BranchKind {
    /// Jcc, JRCXZ or LOOP.
    Conditional,
    /// A direct jump.
    Jump,
    /// A jump through a register or memory.
    IndirectJump,
    /// A direct call.
    Call,
    /// A call through a register or memory.
    IndirectCall,
    /// A near return.
    Return,
}

/// One instruction.
#[derive(Clone, Debug)]
pub struct Instruction {
    /// Its text, in AT&T syntax.
    pub text: String,
    /// Its kind, if it is a near branch.
    pub kind: Option<BranchKind>,
    /// Its target, if it is a direct branch.
    pub target: Option<u64>,
}

impl Instruction {
    fn parse(text: &str) -> Self {
        let mut words = text
            .split_whitespace()
            .skip_while(|word| PREFIXES.contains(word));
        let mnemonic = words.next().unwrap_or_default();
        let target = words
            .next()
            .and_then(|operand| u64::from_str_radix(operand, 16).ok());
        let kind = match (mnemonic, target) {
            ("jmp", Some(_)) => Some(BranchKind::Jump),
            ("jmp", None) => Some(BranchKind::IndirectJump),
            ("call", Some(_)) => Some(BranchKind::Call),
            ("call", None) => Some(BranchKind::IndirectCall),
            ("ret", _) => Some(BranchKind::Return),
            _ if mnemonic.starts_with('j') || mnemonic.starts_with("loop") => {
                Some(BranchKind::Conditional)
            }
            _ => None,
        };
        Self {
            text: text.to_owned(),
            kind,
            target: kind.and(target),
        }
    }
}

/// The code and symbols of a program that is not position-independent.
pub struct Program {
    instructions: BTreeMap<u64, Instruction>,
    symbols: HashMap<String, u64>,
}

impl Program {
    /// Disassembles a program from `workloads/`.
    #[track_caller]
    pub fn workload(name: &str) -> Self {
        Self::load(&workload(name))
    }

    /// Disassembles the program at `path`.
    #[track_caller]
    pub fn load(path: &Path) -> Self {
        let code = stdout_of(
            Command::new("objdump")
                .args(["--disassemble", "--no-show-raw-insn"])
                .arg(path),
        );
        let symbols = stdout_of(Command::new("nm").arg("--defined-only").arg(path));
        Self::parse(&code, &symbols)
    }

    fn parse(code: &str, symbols: &str) -> Self {
        Self {
            instructions: code
                .lines()
                .filter_map(|line| line.trim_start().split_once(":\t"))
                .map(|(address, text)| (hex(address), Instruction::parse(text)))
                .collect(),
            symbols: symbols
                .lines()
                .filter_map(|line| Some((line.rsplit_once(' ')?.1, line.split_once(' ')?.0)))
                .map(|(name, address)| (name.to_owned(), hex(address)))
                .collect(),
        }
    }

    /// The address of a function, variable or label.
    #[track_caller]
    pub fn symbol(&self, name: &str) -> u64 {
        match self.symbols.get(name) {
            Some(&address) => address,
            None => panic!("no symbol {name}"),
        }
    }

    /// The instruction that starts at `address`.
    pub fn instruction(&self, address: u64) -> Option<&Instruction> {
        self.instructions.get(&address)
    }

    /// Checks that the program can take this branch.
    ///
    /// A return must go to the instruction after a call, which that of a signal handler does not.
    pub fn check_branch(&self, from: u64, to: u64) -> Result<(), String> {
        let fail = |why| Err(format!("{from:#x} -> {to:#x}: {why}"));
        let (Some(source), Some(_)) = (self.instruction(from), self.instruction(to)) else {
            return fail("not between instructions of the program".to_owned());
        };
        let before_target = self.instructions.range(..to).next_back();
        let possible = match source.kind {
            None => false,
            Some(BranchKind::Return) => matches!(
                before_target.and_then(|(_, instruction)| instruction.kind),
                Some(BranchKind::Call | BranchKind::IndirectCall)
            ),
            Some(_) => source.target.is_none_or(|target| target == to),
        };
        if possible {
            Ok(())
        } else {
            fail(format!("`{}` cannot go there", source.text))
        }
    }

    /// Checks that the program can run from `start` up to `end` without taking a branch.
    pub fn check_straight_line(&self, start: u64, end: u64) -> Result<(), String> {
        let fail = |why| Err(format!("{start:#x} does not lead to {end:#x}: {why}"));
        if start > end {
            return fail("it lies behind".to_owned());
        }
        let always_taken = self
            .instructions
            .range(start..end)
            .find(|(_, i)| i.kind.is_some_and(|kind| kind != BranchKind::Conditional));
        match always_taken {
            Some((address, instruction)) => fail(format!("{address:#x} is `{}`", instruction.text)),
            None => Ok(()),
        }
    }

    /// Checks an unfiltered stack, youngest entry first: every branch in user space is one of the
    /// program's, and each entry there starts where the one before it led.
    pub fn check_stack(&self, stack: &[Branch]) -> Result<(), String> {
        for branch in stack {
            if !is_kernel(branch.from) && !is_kernel(branch.to) {
                self.check_branch(branch.from, branch.to)?;
            }
        }
        for pair in stack.windows(2) {
            let (start, end) = (pair[1].to, pair[0].from);
            // Linux drops the branch into a fault on the fetch of a new page, as it cannot read its source.
            let faulted_at_once = is_kernel(end) && start >> 12 != pair[1].from >> 12;
            if !faulted_at_once && (!is_kernel(start) || !is_kernel(end)) {
                self.check_straight_line(start, end)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
