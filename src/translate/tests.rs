// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Which code has a copy, and for how long. `fuzz` compares what the copy does.

use super::Start;
use super::fuzz::{DATA, Rig};
use super::layout::{BASE, CODE};
use super::memory::SPACES;
use crate::guest::{Access, Vcpu};
use crate::sample::Ring;
use crate::spec::x86::{
    PAGE_SIZE, PTE_DIRTY, PTE_NO_EXECUTE, PTE_USER, PTE_WRITABLE, RAX, RFLAGS_TF, RSP,
};

const START: u64 = 0x40_0000;

/// Writes `mov eax, value; hlt`.
fn set_program(rig: &Rig, value: u8) {
    rig.vcpu.poke(START, &[0xb8, value, 0, 0, 0, 0xf4]);
}

fn rig() -> Rig {
    let rig = Rig::new(START);
    set_program(&rig, 1);
    rig
}

fn frame(rig: &Rig, address: u64) -> u64 {
    (rig.vcpu
        .linear()
        .translate(address, Access::Read, Ring::Kernel))
    .unwrap()
}

/// RAX after the first stay, if the program has a copy. The stay ends as if by an interrupt.
fn result(rig: &mut Rig) -> Option<u64> {
    rig.vcpu.cpu.rip = START;
    matches!(rig.start(), Start::Copy(_)).then_some(())?;
    rig.advance(6)?;
    Some(rig.vcpu.cpu.registers.general[RAX])
}

#[test]
fn only_code_that_the_program_cannot_write_to_is_copied() {
    let changes: [fn(&mut Rig, u64); 5] = [
        |rig, frame| rig.vcpu.map_to(START, frame, PTE_USER | PTE_WRITABLE),
        |rig, frame| rig.vcpu.map_to(0x7000_0000, frame, PTE_USER | PTE_WRITABLE),
        |rig, frame| rig.vcpu.map_to(START, frame, PTE_USER | PTE_NO_EXECUTE),
        |rig, frame| rig.vcpu.map_to(START, frame, 0),
        |rig, _| rig.vcpu.cpu.registers.rflags |= RFLAGS_TF,
    ];
    assert_eq!(result(&mut rig()), Some(1));
    for change in changes {
        let mut rig = rig();
        let frame = frame(&rig, START);
        change(&mut rig, frame);
        assert_eq!(result(&mut rig), None);
    }
}

#[test]
fn a_new_mapping_ends_the_copy_after_any_interrupt() {
    let mut rig = rig();
    assert_eq!(result(&mut rig), Some(1));
    let frame = rig.vcpu.map(START, PTE_USER);
    set_program(&rig, 2);
    assert_eq!(result(&mut rig), Some(2));
    rig.vcpu.map_to(START, frame, PTE_USER | PTE_NO_EXECUTE);
    assert_eq!(result(&mut rig), None);
}

#[test]
fn new_bytes_end_it_after_a_system_call_or_in_a_dirty_page() {
    for dirty in [0, PTE_DIRTY] {
        let mut rig = rig();
        rig.vcpu.map_to(START, frame(&rig, START), PTE_USER | dirty);
        assert_eq!(result(&mut rig), Some(1));
        set_program(&rig, 2);
        if dirty == 0 {
            rig.translator.distrust();
        }
        assert_eq!(result(&mut rig), Some(2));
    }
}

#[test]
fn a_page_that_keeps_changing_is_left_to_the_tracer() {
    let mut rig = rig();
    let results = (1..6).map(|value| {
        // The other page stays, so this is still the same program.
        rig.vcpu.cpu.rip = START + PAGE_SIZE;
        _ = rig.start();
        set_program(&rig, value);
        rig.translator.distrust();
        result(&mut rig)
    });
    assert_eq!(
        Vec::from_iter(results),
        [Some(1), Some(2), Some(3), None, None]
    );
}

#[test]
fn what_depends_on_the_tables_or_leaves_the_ring_is_stepped() {
    let unusual: [(&str, &[u8]); 9] = [
        ("syscall", &[0x0f, 0x05]),
        ("int3", &[0xcc]),
        ("pushf", &[0x9c]),
        ("cpuid", &[0x0f, 0xa2]),
        ("mov to ds", &[0x8e, 0xd8]),
        ("lsl", &[0x0f, 0x03, 0xc0]),
        ("wrfsbase", &[0xf3, 0x48, 0x0f, 0xae, 0xd0]),
        ("retf", &[0x48, 0xcb]),
        ("jmp with a 32-bit address", &[0x67, 0xff, 0x20]),
    ];
    for (name, code) in unusual {
        let mut rig = rig();
        rig.vcpu.poke(START, code);
        assert!(matches!(rig.start(), Start::AfterOneStep), "{name}");
    }
}

#[test]
fn an_instruction_is_copied_once_both_its_pages_are_there() {
    let (mut rig, second) = (rig(), START + PAGE_SIZE);
    let frame = frame(&rig, second);
    rig.vcpu.poke(second - 2, &[0xb8, 1, 2, 3, 4]);
    rig.vcpu.cpu.rip = second - 2;
    rig.vcpu.map_to(second, frame, 0);
    assert!(matches!(rig.start(), Start::AfterOneStep));
    rig.vcpu.map_to(second, frame, PTE_USER);
    assert!(matches!(rig.start(), Start::Copy(_)));
}

#[test]
fn a_process_that_takes_over_a_copys_place_finds_nothing_of_it() {
    const SECRET: &[u8] = b"\x48\xb8a secret";
    let mut rig = rig();
    rig.vcpu.poke(START, SECRET);
    let shows_secret = |rig: &mut Rig| {
        let Start::Copy(detour) = rig.start() else {
            panic!("no copy");
        };
        let own = std::mem::replace(&mut rig.vcpu.cpu.paging.cr3, detour.cr3);
        let mut bytes = [0; 4096];
        (rig.vcpu
            .linear()
            .read(BASE + u64::from(CODE), &mut bytes, Ring::User))
        .unwrap();
        rig.vcpu.cpu.paging.cr3 = own;
        bytes.windows(SECRET.len()).any(|bytes| bytes == SECRET)
    };
    assert!(shows_secret(&mut rig));
    for _ in 0..2 * SPACES {
        let root = rig.vcpu.map(START + DATA, 0);
        rig.vcpu.cpu.paging.cr3 = root;
        rig.vcpu.map(START, PTE_USER);
        set_program(&rig, 1);
        assert!(!shows_secret(&mut rig));
    }
}

#[test]
fn a_stray_entry_to_ring_0_shows_the_program_no_address_of_the_kernels() {
    const ENTRY: u64 = 0xffff_ffff_8120_0000;
    let mut rig = rig();
    let Start::Copy(detour) = rig.start() else {
        panic!("no copy");
    };
    let mut cpu = rig.vcpu.cpu;
    (cpu.ring, cpu.rip, cpu.paging.cr3) = (Ring::Kernel, ENTRY, detour.cr3);
    cpu.registers.general[RSP] = ENTRY;
    let left = rig.translator.leave(&cpu).unwrap();
    assert!(left.strayed && left.rip != ENTRY);
    assert_eq!(left.registers, rig.vcpu.cpu.registers);
}
