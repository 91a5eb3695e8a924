// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest's own breakpoints and watchpoints.

use super::*;
use crate::guest::Breakpoint;
use crate::spec::x86::RSP;

/// Too high for a return address to be a constant of one instruction.
const LIBRARY: u64 = 0x7f00_0000_0000;
const WRITE: u64 = 0b1001;
const READ_OR_WRITE: u64 = 0b1011;

fn watch(address: u64, condition: u64) -> Option<Breakpoint> {
    Some(Breakpoint { address, condition })
}

#[test]
fn a_copy_runs_only_beside_watchpoints_that_fire_there() {
    let write = watch(0x1000, WRITE);
    for (breakpoints, has_copy) in [
        ([write, None, write, None], true),
        ([write, write, write, None], false),
        ([write, watch(0x1000, READ_OR_WRITE), None, None], false),
        ([Some(Breakpoint::code(START)), None, None, None], false),
        ([watch(!0xfff, WRITE), None, None, None], false),
    ] {
        let mut rig = rig(Origin::File);
        rig.vcpu.breakpoints = breakpoints;
        assert_eq!(result(&mut rig).is_some(), has_copy, "{breakpoints:x?}");
    }
}

#[test]
fn a_call_is_complete_once_it_has_written_to_a_watched_stack() {
    // call 1f; hlt; 1: hlt
    let direct: &[u8] = &[0xe8, 1, 0, 0, 0, 0xf4, 0xf4];
    // call *%rax
    let indirect: &[u8] = &[0xff, 0xd0, 0, 0, 0, 0xf4, 0xf4];
    for (code, len) in [(direct, 5), (indirect, 2)] {
        let mut calls = 0;
        for steps in 1..20 {
            let mut rig = Rig::new(LIBRARY, Origin::File);
            rig.vcpu.poke(LIBRARY, code);
            rig.vcpu.cpu.registers.general[RAX] = LIBRARY + 6;
            let mut expected = rig.vcpu.cpu.registers.general;
            let slot = expected[RSP] - 8;
            rig.vcpu.breakpoints[0] = watch(slot, WRITE);

            let detour = detour(&mut rig);
            let pc = rig.stay(detour, steps, |_| ()).pc;
            let [written] = rig.vcpu.linear().read_words(slot).unwrap();
            if written != 0 {
                (expected[RSP], calls) = (slot, calls + 1);
                assert_eq!((written, pc), (LIBRARY + len, LIBRARY + 6));
            }
            assert_eq!(rig.vcpu.cpu.registers.general, expected);
        }
        assert_ne!(calls, 0);
    }
}
