// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Where the executor stops, and what others see of it. `fuzz` compares its results.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use vm_memory::bitmap::{AtomicBitmap, Bitmap};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use super::fuzz::Refuser;
use super::*;
use crate::guest::{Access, Vcpu};
use crate::spec::x86::{
    LARGE_PAGE, PAGE_SIZE, PTE_ACCESSED, PTE_DIRTY, PTE_USER, PTE_WRITABLE, RDI, RFLAGS_DF, RSI,
};
use crate::testing::machine::{KERNEL_CODE, KERNEL_DATA, machine};
use crate::testing::vcpu::FakeVcpu;

const START: u64 = KERNEL_CODE + 0x100;
const DATA: u64 = KERNEL_DATA + PAGE_SIZE;
const MARKED: u64 = PTE_WRITABLE | PTE_ACCESSED | PTE_DIRTY;

const NOP: &[u8] = &[0x90];
const HLT: &[u8] = &[0xf4];
const LOAD_FROM_RSI: &[u8] = &[0x48, 0x8b, 0x06];
const STORE_TO_RDI: &[u8] = &[0x48, 0x89, 0x07];
const RDMSR: &[u8] = &[0x0f, 0x32];

/// A vCPU whose pointers lead to [`DATA`], which has these `PTE_*` flags.
fn vcpu(code: &[&[u8]], flags: u64) -> FakeVcpu {
    let mut vcpu = machine();
    vcpu.map(DATA, flags);
    vcpu.poke(START, &[&code.concat(), HLT].concat());
    vcpu.cpu.rip = START;
    vcpu.cpu.registers.general[RSI..=RDI].fill(DATA);
    vcpu
}

fn steps(mut vcpu: FakeVcpu) -> usize {
    Executor::new().run(&mut vcpu.cpu, &vcpu.memory, &mut Refuser)
}

fn physical(vcpu: &FakeVcpu, address: u64) -> u64 {
    (vcpu.linear().translate(address, Access::Read, Ring::Kernel)).unwrap()
}

/// Notes each trap, and answers it with its number.
struct Counting(Vec<PmuAccess>);

impl Server for Counting {
    fn serve(&mut self, _: u64, trap: PmuAccess) -> Served {
        self.0.push(trap);
        Served::GoOn(self.0.len() as u64 * 0x1_0000_0001)
    }

    fn tsc(&mut self) -> Option<u64> {
        Some(7 << 32 | 9)
    }
}

#[test]
fn it_stops_before_whatever_is_not_certain() {
    let stops: [(&str, &[u8]); 14] = [
        ("sti", &[0xfb]),
        ("popf", &[0x9d]),
        ("iret", &[0x48, 0xcf]),
        ("swapgs", &[0x0f, 0x01, 0xf8]),
        ("mov to cr3", &[0x0f, 0x22, 0xd8]),
        ("pause", &[0xf3, 0x90]),
        ("mfence", &[0x0f, 0xae, 0xf0]),
        ("lock inc", &[0xf0, 0xff, 0x07]),
        ("xchg with memory", &[0x87, 0x07]),
        ("pxor", &[0x66, 0x0f, 0xef, 0xc0]),
        ("rdrand", &[0x0f, 0xc7, 0xf0]),
        ("bsr of zero", &[0x0f, 0xbd, 0xc0]),
        ("division by zero", &[0xf7, 0xf0]),
        ("ret to ring 3's half", &[0xc3]),
    ];
    for (name, code) in stops {
        assert_eq!(steps(vcpu(&[NOP, code], MARKED)), 1, "{name}");
    }
}

#[test]
fn it_runs_only_a_kernel_that_nothing_can_interrupt() {
    let with = |change: fn(&mut Cpu)| {
        // The second instruction is STOSB.
        let mut vcpu = vcpu(&[NOP, &[0xaa]], MARKED);
        change(&mut vcpu.cpu);
        steps(vcpu)
    };
    assert_eq!(with(|_| ()), 2);
    assert_eq!(with(|cpu| cpu.registers.rflags |= RFLAGS_DF), 1);
    assert_eq!(with(|cpu| cpu.registers.rflags |= RFLAGS_IF), 0);
    assert_eq!(with(|cpu| cpu.registers.rflags |= RFLAGS_TF), 0);
    assert_eq!(with(|cpu| cpu.paging.cr4 |= CR4_CET), 0);
    assert_eq!(with(|cpu| cpu.ring = Ring::User), 0);
    assert_eq!(with(|cpu| cpu.bitness = 32), 0);
}

#[test]
fn it_touches_only_kernel_ram_that_is_marked_already() {
    let with = |flags| vcpu(&[LOAD_FROM_RSI, STORE_TO_RDI], flags);
    assert_eq!(steps(with(MARKED)), 2);
    for missing in [PTE_DIRTY, PTE_WRITABLE] {
        assert_eq!(steps(with(MARKED & !missing)), 1);
    }
    assert_eq!(steps(with(MARKED & !PTE_ACCESSED)), 0);
    assert_eq!(steps(with(MARKED | PTE_USER)), 0);
    let mut device = with(MARKED);
    device.map_to(DATA, 0xfee0_0000, MARKED);
    assert_eq!(steps(device), 0);
    let mut astride = with(MARKED);
    astride.cpu.registers.general[RDI] = DATA - 4;
    assert_eq!(steps(astride), 1);
}

#[test]
fn each_address_in_a_large_page_keeps_its_offset_and_its_permissions() {
    const PAGE: u64 = KERNEL_CODE + LARGE_PAGE;
    // The executor remembers this one in the same place.
    const OTHER: u64 = PAGE + 16 * LARGE_PAGE;
    let with = |flags, target| {
        let load_from_rdi = &[0x48, 0x8b, 0x17];
        let mut vcpu = vcpu(&[LOAD_FROM_RSI, load_from_rdi, STORE_TO_RDI], MARKED);
        vcpu.map_large(PAGE, 2 * LARGE_PAGE, flags);
        vcpu.map_large(OTHER, 4 * LARGE_PAGE, flags);
        vcpu.cpu.registers.general[RSI..=RDI].copy_from_slice(&[PAGE + 0x5008, target]);
        vcpu.poke(PAGE + 0x5008, &[1]);
        vcpu.poke(target, &[2]);
        let steps = Executor::new().run(&mut vcpu.cpu, &vcpu.memory, &mut Refuser);
        let stored: u64 = (vcpu.memory.read_obj(GuestAddress(physical(&vcpu, target)))).unwrap();
        (steps, vcpu.cpu.registers.general[RDX], stored)
    };
    for target in [PAGE + 0x1f_f010, OTHER + 0x5008] {
        assert_eq!(with(MARKED, target), (3, 2, 1));
        assert_eq!(with(MARKED & !PTE_DIRTY, target), (2, 2, 2));
    }
}

#[test]
fn changed_code_is_never_run_as_it_was() {
    let (mut executor, mut vcpu) = (Executor::new(), vcpu(&[NOP, NOP, STORE_TO_RDI], MARKED));
    let mut run = |vcpu: &FakeVcpu| executor.run(&mut { vcpu.cpu }, &vcpu.memory, &mut Refuser);
    assert_eq!(run(&vcpu), 3);
    // The data page becomes another name for the code.
    vcpu.map_to(DATA, physical(&vcpu, KERNEL_CODE), MARKED);
    assert_eq!(run(&vcpu), 2);
    vcpu.poke(START + 1, HLT);
    assert_eq!(run(&vcpu), 1);
}

#[test]
fn an_instruction_may_lie_in_two_pages() {
    let mut vcpu = vcpu(&[], MARKED);
    vcpu.poke(DATA - 2, &[0xb8, 1, 2, 3, 4, 0xf4]);
    let mut executor = Executor::new();
    for last in [4, 5] {
        vcpu.poke(DATA + 2, &[last]);
        vcpu.cpu.rip = DATA - 2;
        executor.run(&mut vcpu.cpu, &vcpu.memory, &mut Refuser);
        assert_eq!(
            vcpu.cpu.registers.general[RAX],
            u64::from(last) << 24 | 0x03_0201
        );
    }
}

#[test]
fn traps_go_to_the_server_with_their_operands() {
    // rdtsc; wrmsr; inc ecx; rdmsr; wrmsr; rdpmc; pushf; cli; pop rsi
    let code = [
        0x0f, 0x31, 0x0f, 0x30, 0xff, 0xc1, 0x0f, 0x32, 0x0f, 0x30, 0x0f, 0x33, 0x9c, 0xfa, 0x5e,
    ];
    let (mut vcpu, mut server) = (vcpu(&[&code], MARKED), Counting(Vec::new()));
    vcpu.cpu.registers.rflags = RFLAGS_RF | 2;
    Executor::new().run(&mut vcpu.cpu, &vcpu.memory, &mut server);
    use PmuAccess::{Rdmsr, Rdpmc, Wrmsr};
    assert_eq!(
        server.0,
        [
            Wrmsr(0, 7 << 32 | 9),
            Rdmsr(1),
            Wrmsr(1, 2 << 32 | 2),
            Rdpmc(1)
        ]
    );
    let registers = vcpu.cpu.registers;
    assert_eq!(
        [RAX, RDX, RSI].map(|number| registers.general[number]),
        [4, 4, 2]
    );
    assert_eq!(
        (vcpu.cpu.rip, registers.rflags),
        (START + code.len() as u64, 2)
    );
}

#[test]
fn every_run_ends() {
    assert_eq!(steps(vcpu(&[&[0xeb, 0xfe]], MARKED)), MOST_STEPS_TO_TRAP);
    let mut vcpu = vcpu(&[RDMSR, &[0xeb, 0xfc]], MARKED);
    let steps = Executor::new().run(&mut vcpu.cpu, &vcpu.memory, &mut Counting(Vec::new()));
    assert_eq!(steps, MOST_STEPS);
}

#[test]
fn a_run_decodes_only_so_much() {
    // Each jump to the next instruction ends a block.
    let mut vcpu = vcpu(&[&[0xeb, 0].repeat(1000)], MARKED);
    let mut executor = Executor::new();
    for expected in [512, 1000] {
        vcpu.cpu.rip = START;
        assert_eq!(
            executor.run(&mut vcpu.cpu, &vcpu.memory, &mut Refuser),
            expected
        );
    }
}

#[test]
fn more_code_than_it_remembers_still_runs() {
    let (mut vcpu, mut executor) = (vcpu(&[], MARKED), Executor::new());
    for round in 0..5000u32 {
        vcpu.poke(START, &[&[0xb8], &round.to_le_bytes()[..], HLT].concat());
        vcpu.cpu.rip = START;
        executor.run(&mut vcpu.cpu, &vcpu.memory, &mut Refuser);
        assert_eq!(vcpu.cpu.registers.general[RAX], u64::from(round));
    }
}

#[test]
fn only_a_store_marks_its_page_dirty() {
    let mut vcpu = vcpu(&[LOAD_FROM_RSI, STORE_TO_RDI], MARKED);
    vcpu.cpu.registers.general[RSI] = KERNEL_DATA;
    let mut bytes = vec![0; 32 * PAGE_SIZE as usize];
    let logged = GuestMemoryMmap::<AtomicBitmap>::from_ranges(&[(GuestAddress(0), bytes.len())]);
    let logged = logged.unwrap();
    vcpu.physical().read(0, &mut bytes).unwrap();
    Physical::write(&logged, 0, &bytes).unwrap();
    let region = logged.iter().next().unwrap().get_mmap();
    region.bitmap().reset();
    Executor::new().run(&mut vcpu.cpu, &logged, &mut Refuser);
    let pages = (0..bytes.len()).step_by(PAGE_SIZE as usize);
    let dirty = Vec::from_iter(pages.filter(|page| region.bitmap().dirty_at(*page)));
    assert_eq!(dirty, [physical(&vcpu, DATA) as usize]);
}

#[test]
fn another_cpu_sees_stores_whole_and_in_order() {
    // 1: add rax, rdx; mov [rdi], rax; mov [rdi + 64], rax; jmp 1b
    let code = [
        &[0x48, 0x01, 0xd0],
        STORE_TO_RDI,
        &[0x48, 0x89, 0x47, 0x40, 0xeb, 0xf4],
    ];
    let mut vcpu = vcpu(&code, MARKED);
    vcpu.cpu.registers.general[RDX] = 0x1_0000_0001;
    let (data, memory) = (physical(&vcpu, DATA), &vcpu.memory);
    let read =
        |offset, order| Bytes::load::<u64>(memory, GuestAddress(data + offset), order).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut executor = Executor::new();
            (0..2000).for_each(|_| _ = executor.run(&mut vcpu.cpu, memory, &mut Refuser));
        });
        while !writer.is_finished() {
            let (second, first) = (read(64, Acquire), read(0, Relaxed));
            assert!(first >= second && first >> 32 == first & 0xffff_ffff);
        }
    });
    assert_eq!(
        read(64, Relaxed) >> 32,
        2000 * MOST_STEPS_TO_TRAP as u64 / 4
    );
}
