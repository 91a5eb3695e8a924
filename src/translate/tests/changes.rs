// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Which code has a copy, and for how long.

use super::*;
use crate::sample::{BranchFilter, Rings};
use crate::spec::x86::{
    PAGE_SIZE, PTE_DIRTY, PTE_NO_EXECUTE, PTE_USER, PTE_WRITABLE, RDI, RFLAGS_TF,
};
use crate::translate::rig::DATA;
use crate::translate::tables::PTE_SAVED_DIRTY;

const HEADER: u64 = START - PAGE_SIZE;

#[test]
fn only_what_ring_3_may_run_undisturbed_is_copied() {
    let changes: [fn(&mut Rig, u64); 4] = [
        |rig, frame| rig.vcpu.map_to(START, frame, PTE_USER | PTE_NO_EXECUTE),
        |rig, frame| rig.vcpu.map_to(START, frame, 0),
        |rig, _| rig.vcpu.cpu.registers.rflags |= RFLAGS_TF,
        |rig, _| rig.vcpu.cpu.selectors[1] = 7,
    ];
    for origin in [Origin::File, Origin::RunTime] {
        for (change, has_run) in changes.into_iter().flat_map(|c| [(c, false), (c, true)]) {
            let mut rig = rig(origin);
            assert!(!has_run || result(&mut rig) == Some(1));
            let frame = frame(&rig, START);
            change(&mut rig, frame);
            assert_eq!(result(&mut rig), None);
        }
    }
}

#[test]
fn a_new_frame_is_copied_anew() {
    for origin in [Origin::File, Origin::RunTime] {
        let mut rig = rig(origin);
        for value in 2..2000 {
            // The other page stays, so this is still the same program.
            rig.vcpu.cpu.rip = START + PAGE_SIZE;
            detour(&mut rig);
            rig.vcpu.map(START, PTE_USER);
            set_program(&rig, value as u8);
            assert_eq!(result(&mut rig), Some(value & 255));
        }
    }
}

#[test]
fn code_that_is_not_a_files_may_change_at_any_time() {
    let kinds: [fn(&mut Rig, u64); 5] = [
        |rig, frame| rig.vcpu.map_to(START, frame, PTE_USER | PTE_WRITABLE),
        // A debugger has written to it.
        |rig, frame| rig.vcpu.map_to(START, frame, PTE_USER | PTE_DIRTY),
        |rig, frame| rig.vcpu.map_to(START, frame, PTE_USER | PTE_SAVED_DIRTY),
        // Shared memory, with no file below it, and above a file's end.
        |rig, _| rig.vcpu.poke(HEADER, &[0]),
        |rig, _| rig.vcpu.poke(HEADER + 64 + 56 + 32, &[0; 8]),
    ];
    for kind in kinds {
        let mut rig = rig(Origin::File);
        let frame = frame(&rig, START);
        kind(&mut rig, frame);
        for value in 1..6 {
            set_program(&rig, value);
            assert_eq!(result(&mut rig), Some(value.into()));
        }
    }
}

/// Runs the instruction `code`, which is in the second page, to the end of its stay.
fn run_elsewhere(rig: &mut Rig, code: &[u8], rax: u64, rdi: u64) {
    rig.vcpu.poke(START + PAGE_SIZE, code);
    let own = rig.vcpu.cpu;
    let cpu = &mut rig.vcpu.cpu;
    (
        cpu.rip,
        cpu.registers.general[RAX],
        cpu.registers.general[RDI],
    ) = (START + PAGE_SIZE, rax, rdi);
    let detour = detour(rig);
    rig.stay(detour, 8, |_| ());
    rig.vcpu.cpu = own;
}

#[test]
fn a_files_code_is_compared_after_a_write_a_switch_or_cpuid() {
    let occasions: [fn(&mut Rig); 3] = [
        |rig| run_elsewhere(rig, &[0x0f, 0x05], 18, 3),
        |rig| rig.translator.distrust(),
        |rig| run_elsewhere(rig, &[0x0f, 0xa2], 0, 0),
    ];
    for occasion in occasions {
        let mut rig = rig(Origin::File);
        assert_eq!(result(&mut rig), Some(1));
        rig.vcpu.poke(START + PAGE_SIZE, &[0]);
        occasion(&mut rig);
        set_program(&rig, 2);
        assert_eq!(result(&mut rig), Some(2));
    }
}

/// The steps that the copy takes to pass the first instruction. One that compares it takes more.
fn first_steps(rig: &mut Rig) -> u64 {
    let passes = |steps: &u64| {
        rig.vcpu.cpu.rip = START;
        let detour = detour(rig);
        rig.stay(detour, *steps, |_| ()).pc != START
    };
    (1..).find(passes).unwrap()
}

#[test]
fn a_child_finds_its_parents_file_without_the_header() {
    assert!(first_steps(&mut rig(Origin::RunTime)) > 1);
    let mut rig = rig(Origin::File);
    assert_eq!(first_steps(&mut rig), 1);
    let frame = frame(&rig, START);
    rig.vcpu.cpu.paging.cr3 = rig.vcpu.map(START + DATA, 0);
    rig.vcpu.map_to(START, frame, PTE_USER);
    assert_eq!(first_steps(&mut rig), 1);
}

#[test]
fn an_instruction_is_copied_once_both_its_pages_are_there_and_goes_with_either() {
    let (mut rig, second) = (rig(Origin::File), START + PAGE_SIZE);
    let frame = frame(&rig, second);
    rig.vcpu.poke(second - 2, &[0xb8, 1, 2, 3, 4]);
    rig.vcpu.cpu.rip = second - 2;
    for flags in [0, PTE_USER, 0] {
        rig.vcpu.map_to(second, frame, flags);
        assert_eq!(matches!(rig.start(), Start::Copy(_)), flags != 0);
    }
}

#[test]
fn what_depends_on_the_tables_or_leaves_the_ring_is_stepped() {
    let unusual: [(&str, &[u8]); 11] = [
        ("int3", &[0xcc]),
        ("pushf", &[0x9c]),
        ("cpuid", &[0x0f, 0xa2]),
        ("mov to ds", &[0x8e, 0xd8]),
        ("mov from cs", &[0x8c, 0xc8]),
        ("pop fs", &[0x0f, 0xa1]),
        ("lss", &[0x0f, 0xb2, 0x03]),
        ("lsl", &[0x0f, 0x03, 0xc0]),
        ("wrfsbase", &[0xf3, 0x48, 0x0f, 0xae, 0xd0]),
        ("retf", &[0x48, 0xcb]),
        ("jmp with a 32-bit address", &[0x67, 0xff, 0x20]),
    ];
    for (name, code) in unusual {
        let mut rig = rig(Origin::File);
        rig.vcpu.poke(START, code);
        let detour = detour(&mut rig);
        assert_eq!(rig.stay(detour, 8, |_| ()).pc, START, "{name}");
        assert!(matches!(rig.start(), Start::AfterOneStep), "{name}");
    }
}

#[test]
fn the_longest_copy_of_a_block_fits_into_a_page() {
    // adc [rip], eax, which has every kind of access and needs a register; and jo .+2, or loop .+2
    let access: &[u8] = &[0x11, 0x05, 0, 0, 0, 0];
    let reading = [&[0x66; 6][..], &[0x13, 0x05, 0, 0, 0, 0]].concat();
    let conditions = [&reading[..], &reading, &reading, &[0xe2, 0]].concat();
    for (origin, piece) in [(Origin::File, access), (Origin::RunTime, &conditions)] {
        let (base, code) = (0x7fff_f7dd_0000, piece.repeat(64));
        let mut rig = Rig::new(base, origin);
        rig.vcpu.poke(base, &code);
        rig.periods.fill(Some(1000));
        rig.filter = Some(BranchFilter {
            rings: Rings::ALL,
            kinds: BranchFilter::ALL_KINDS,
            call_stack: false,
            depth: 32,
        });
        assert!(matches!(rig.start(), Start::Copy(_)));
    }
}
