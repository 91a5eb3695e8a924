// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The judge of branch stacks must itself reject false ones.

use super::*;

const CODE: &str = "
0000000000001000 <main>:
    1000:\tcall   1010 <leaf>
    1005:\tdec    %ecx
    1007:\tjne    1000 <main>
    1009:\tnotrack jmp *%rax
0000000000001010 <leaf>:
    1010:\tnop
    1011:\tret
";

fn check(stack: &[(u64, u64)]) -> Result<(), String> {
    let stack: Vec<_> = stack
        .iter()
        .map(|&(from, to)| Branch {
            from,
            to,
            prediction: '-',
            cycles: 0,
            kind: String::new(),
        })
        .collect();
    Program::parse(CODE, "").check_stack(&stack)
}

const CALL: (u64, u64) = (0x1000, 0x1010);
const RETURN: (u64, u64) = (0x1011, 0x1005);
const LOOP: (u64, u64) = (0x1007, 0x1000);
const INDIRECT: (u64, u64) = (0x1009, 0x1000);

#[test]
fn accepts_a_true_history() {
    assert_eq!(check(&[INDIRECT, RETURN, CALL, LOOP, RETURN, CALL]), Ok(()));
}

#[test]
fn rejects_false_branches() {
    assert!(check(&[(0x1005, 0x1000)]).is_err(), "not a branch");
    assert!(check(&[(0x1001, 0x1010)]).is_err(), "inside an instruction");
    assert!(check(&[(0x1007, 0x1005)]).is_err(), "wrong target");
    assert!(check(&[(0x1011, 0x1007)]).is_err(), "return to no call");
}

#[test]
fn rejects_gaps_and_the_wrong_order() {
    assert!(check(&[LOOP, LOOP]).is_err(), "the call is missing");
    assert!(check(&[CALL, RETURN, LOOP]).is_err(), "oldest first");
}

#[test]
fn rejects_a_ring_change_without_a_branch() {
    let kernel = (0xffff_ffff_8100_0000, 0xffff_ffff_8100_0040);
    assert!(check(&[kernel, CALL]).is_err());
    assert!(check(&[CALL, kernel]).is_err());
}

#[test]
fn reads_a_real_program() {
    let program = Program::workload("hot");
    assert!(program.instruction(program.symbol("one_quarter")).is_some());
}
