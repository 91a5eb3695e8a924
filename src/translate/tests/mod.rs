// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What `fuzz`, which compares what a copy does, leaves out.

mod changes;
mod kernel;
mod privacy;
mod watchpoints;

use super::Start;
use super::rig::{Origin, Rig};
use crate::guest::{Access, Detour, Vcpu};
use crate::sample::Ring;
use crate::spec::x86::RAX;

const START: u64 = 0x50_0000;

/// Writes `mov eax, value; hlt`.
fn set_program(rig: &Rig, value: u8) {
    rig.vcpu.poke(START, &[0xb8, value, 0, 0, 0, 0xf4]);
}

fn rig(origin: Origin) -> Rig {
    let rig = Rig::new(START, origin);
    set_program(&rig, 1);
    rig
}

fn frame(rig: &Rig, address: u64) -> u64 {
    (rig.vcpu
        .linear()
        .translate(address, Access::Read, Ring::Kernel))
    .unwrap()
}

#[track_caller]
fn detour(rig: &mut Rig) -> Detour {
    match rig.start() {
        Start::Copy(detour) => detour,
        other => panic!("{other:?}"),
    }
}

/// RAX after the program's first instruction, if it has a copy. Interrupts end its stays.
fn result(rig: &mut Rig) -> Option<u64> {
    rig.vcpu.cpu.rip = START;
    for steps in 1..100 {
        let Start::Copy(detour) = rig.start() else {
            break;
        };
        if rig.stay(detour, steps, |_| ()).pc != START {
            return Some(rig.vcpu.cpu.registers.general[RAX]);
        }
    }
    None
}
