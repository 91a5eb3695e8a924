// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hostile page tables, a second page walker to judge the first, and a hostile machine.

use std::cell::Cell;

use super::fake::FakeVcpu;
use super::{Access, Cpu, Fault, Physical, Table, Vcpu};
use crate::fuzz::Input;
use crate::sample::Ring;
use crate::spec::x86::{MSR_CSTAR, MSR_LSTAR, PAGE_SIZE, PTE_USER, PTE_WRITABLE, RSP};

/// Translates as volume 3A says it, with none of the walker's code or constants: first the walk
/// (5.5.4), then the rights that all its entries grant (5.6).
fn reference(vcpu: &FakeVcpu, address: u64, access: Access, ring: Ring) -> Option<u64> {
    let bit = |value: u64, number: u32| value >> number & 1 == 1;
    let frame = |value: u64, low: u32| (value % (1 << 52)) >> low << low;
    let paging = vcpu.cpu.paging;
    let mut low = if bit(paging.cr4, 12) { 57 } else { 48 };
    if !bit(paging.efer, 10) || (low..64).any(|n| bit(address, n) != bit(address, low - 1)) {
        return None;
    }
    let (mut entries, mut last) = (Vec::new(), paging.cr3);
    while low > 12 && (entries.is_empty() || !bit(last, 7)) {
        low -= 9;
        let (slot, mut bytes) = (frame(last, 12) + (address >> low) % 512 * 8, [0; 8]);
        vcpu.physical().read(slot, &mut bytes).ok()?;
        last = u64::from_le_bytes(bytes);
        entries.push(last);
    }
    let all = |number, set| entries.iter().all(|&entry| bit(entry, number) == set);
    let permitted = match access {
        Access::Read => true,
        Access::Write => all(1, true) || ring == Ring::Kernel && !bit(paging.cr0, 16),
        Access::Execute => all(63, false),
    };
    (all(0, true) && low <= 30 && permitted && (ring == Ring::Kernel || all(2, true)))
        .then(|| frame(last, low) + address % (1 << low))
}

/// The bytes from `address` on, up to the first that `access` cannot reach.
fn reachable(vcpu: &FakeVcpu, address: u64, len: usize, access: Access, ring: Ring) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < len {
        let at = address.wrapping_add(bytes.len() as u64);
        let mut part = vec![0; (len - bytes.len()).min((PAGE_SIZE - at % PAGE_SIZE) as usize)];
        match reference(vcpu, at, access, ring) {
            Some(physical) if vcpu.physical().read(physical, &mut part).is_ok() => {}
            _ => break,
        }
        bytes.extend(part);
    }
    bytes
}

/// A vCPU that counts accesses to its memory, and panics at a write that it has not allowed.
pub(crate) struct Spy<'a> {
    vcpu: &'a FakeVcpu,
    /// Linear addresses and lengths.
    allowed: Vec<(u64, u64)>,
    pub(crate) reads: Cell<usize>,
    pub(crate) writes: Cell<usize>,
}

impl<'a> Spy<'a> {
    pub(crate) fn new(vcpu: &'a FakeVcpu, allowed: Vec<(u64, u64)>) -> Self {
        Self {
            vcpu,
            allowed,
            reads: Cell::new(0),
            writes: Cell::new(0),
        }
    }
}

impl Physical for Spy<'_> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        self.reads.update(|reads| reads + 1);
        self.vcpu.physical().read(address, bytes)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        let covers = |&(start, len): &(u64, u64)| {
            let first = address.wrapping_sub(start) % PAGE_SIZE;
            let offsets = (first..len).step_by(PAGE_SIZE as usize);
            offsets
                .take_while(|offset| offset + bytes.len() as u64 <= len)
                .any(|offset| {
                    let linear = start.wrapping_add(offset);
                    reference(self.vcpu, linear, Access::Write, Ring::Kernel) == Some(address)
                })
        };
        let in_one_page = address % PAGE_SIZE + bytes.len() as u64 <= PAGE_SIZE;
        assert!(
            in_one_page && self.allowed.iter().any(covers),
            "a stray write at {address:#x}"
        );
        self.writes.update(|writes| writes + 1);
        self.vcpu.physical().write(address, bytes)
    }
}

impl Vcpu for Spy<'_> {
    fn cpu(&self) -> &Cpu {
        self.vcpu.cpu()
    }

    fn physical(&self) -> &dyn Physical {
        self
    }

    fn msr(&self, index: u32) -> Option<u64> {
        self.vcpu.msr(index)
    }

    fn xmm(&self) -> Option<[u128; 16]> {
        self.vcpu.xmm()
    }

    fn tsc(&self) -> Option<u64> {
        self.vcpu.tsc()
    }

    fn is_traceable(&self) -> bool {
        self.vcpu.is_traceable()
    }
}

/// The slots of a table that addresses mostly go through, so that walks get somewhere.
const SLOTS: [u64; 4] = [0, 511, 1, 256];

fn near_a_page_end(input: &mut Input) -> u64 {
    if input.one_in(8) {
        return input.number();
    }
    let page = (0..5).fold(0, |page, _| page << 9 | input.choose(&SLOTS));
    let unused = input.choose(&[16, 7]);
    let address = (page << 12 | (PAGE_SIZE - 1 - input.below(64))) << unused;
    (address.cast_signed() >> unused).cast_unsigned()
}

/// Walks page tables that point anywhere, themselves included. Returns the successful walks.
pub fn paging(data: &[u8]) -> u64 {
    let (mut input, mut vcpu) = (Input(data), FakeVcpu::new());
    let table = |input: &mut Input| PAGE_SIZE * (1 + input.below(4));
    for slot in (1..=4).flat_map(|table| SLOTS.map(|slot| table * PAGE_SIZE + slot * 8)) {
        let entry = table(&mut input) | 7;
        vcpu.physical().write(slot, &entry.to_le_bytes()).unwrap();
    }
    let mut translated = 0;
    while !input.is_empty() {
        match input.below(8) {
            0 => {
                let slot = table(&mut input) + input.choose(&SLOTS) * 8;
                let entry = (table(&mut input) | input.choose(&[7, 7, 0x87])) ^ input.number();
                vcpu.physical().write(slot, &entry.to_le_bytes()).unwrap();
            }
            1 => {
                let paging = &mut vcpu.cpu.paging;
                (paging.cr0, paging.cr4) = (input.number(), input.number());
                paging.efer = !input.number();
                paging.cr3 = table(&mut input) ^ input.maybe(Input::number).unwrap_or(0);
            }
            _ => translated += u64::from(check_access(&vcpu, &mut input)),
        }
    }
    translated
}

fn check_access(vcpu: &FakeVcpu, input: &mut Input) -> bool {
    let address = near_a_page_end(input);
    let access = input.choose(&[Access::Read, Access::Execute, Access::Write]);
    let ring = input.choose(&[Ring::Kernel, Ring::User]);
    let len = input.below(80) as usize + input.choose(&[0, 0, 0, 2 * PAGE_SIZE as usize]);
    let allowed = (access == Access::Write).then_some((address, len as u64));
    let spy = Spy::new(vcpu, Vec::from_iter(allowed));
    let linear = spy.linear();

    let physical = linear.translate(address, access, ring).ok();
    assert_eq!(physical, reference(vcpu, address, access, ring));
    assert!(spy.reads.get() <= 5);

    let mut bytes = vec![input.byte(); len];
    let expected = |ring| reachable(vcpu, address, len, access, ring);
    match access {
        Access::Read => assert_eq!(
            linear.read(address, &mut bytes, ring).ok().map(|()| bytes),
            Some(expected(ring)).filter(|bytes| bytes.len() == len)
        ),
        Access::Execute => {
            let fetched = linear.fetch(address, &mut bytes, ring);
            assert_eq!(bytes[..fetched], expected(ring));
        }
        Access::Write => {
            let writable = expected(Ring::Kernel).len() == len;
            let written = linear.write(address, &bytes).is_ok();
            // A write that lands in its own page tables may stop halfway.
            assert_eq!(written || spy.writes.get() > 0, writable);
        }
    }
    physical.is_some()
}

pub(crate) const USER_CODE: u64 = 0x40_0000;
pub(crate) const USER_DATA: u64 = 0x7fff_f000;
pub(crate) const KERNEL_CODE: u64 = 0xffff_ffff_8000_0000;
/// The IDT, the GDT at 0x800, and a stack.
pub(crate) const KERNEL_DATA: u64 = KERNEL_CODE + PAGE_SIZE;
const PAGES: [u64; 4] = [USER_CODE, USER_DATA, KERNEL_CODE, KERNEL_DATA];

/// Linux's code selectors: the kernel's, and those for 64-bit and 32-bit programs.
pub(crate) const SELECTORS: [u64; 3] = [0x10, 0x33, 0x23];

/// A vCPU in the smallest kernel that has system calls and exception handlers.
pub(crate) fn machine() -> FakeVcpu {
    let mut vcpu = FakeVcpu::new();
    for (page, flags) in PAGES.into_iter().zip([PTE_USER, PTE_USER, 0, 0]) {
        vcpu.map(page, flags | PTE_WRITABLE);
    }
    let table = |base| Table { base, limit: 0x1ff };
    (vcpu.cpu.idt, vcpu.cpu.gdt) = (table(KERNEL_DATA), table(KERNEL_DATA + 0x800));
    for (selector, upper) in SELECTORS.into_iter().zip([0xaf_9b, 0xaf_fb, 0xcf_fb]) {
        let descriptor: u64 = upper << 40 | 0xffff;
        vcpu.poke(
            vcpu.cpu.gdt.base + (selector & !7),
            &descriptor.to_le_bytes(),
        );
    }
    for vector in [3, 6, 13, 14] {
        let offset = u64::from(vector as u8) * 16;
        let gate = 0xffff_ffff_8000_8e00_0010_0000 | u128::from(offset);
        vcpu.poke(KERNEL_DATA + offset, &gate.to_le_bytes());
        // add rsp, 8; iretq
        vcpu.poke(KERNEL_CODE + offset, &[0x48, 0x83, 0xc4, 8, 0x48, 0xcf]);
    }
    // sysretq, then sysretl
    vcpu.poke(KERNEL_CODE, &[0x48, 0x0f, 0x07, 0x0f, 0x07]);
    vcpu.msrs
        .extend([(MSR_LSTAR, KERNEL_CODE), (MSR_CSTAR, KERNEL_CODE + 3)]);
    vcpu.cpu.rip = KERNEL_CODE;
    vcpu.cpu.registers.general[RSP] = KERNEL_DATA + 0xf00;
    vcpu
}

/// Any number, but most likely an address near the start or the end of a page of [`machine`].
pub(crate) fn pointer(input: &mut Input) -> u64 {
    match input.below(4) {
        0 | 1 => input.choose(&PAGES) + input.below(256),
        2 => input.choose(&PAGES) + PAGE_SIZE - input.below(256),
        _ => input.number(),
    }
}

/// Changes a register, a descriptor table, a page table or any other memory of a [`machine`].
pub(crate) fn disturb(vcpu: &mut FakeVcpu, input: &mut Input) {
    let (value, cpu) = (pointer(input), &mut vcpu.cpu);
    match input.below(12) {
        0..=3 => cpu.registers.general[input.below(16) as usize] = value,
        4 => cpu.registers.rflags = input.word(),
        5 => match input.below(8) {
            0 => cpu.fs_base = value,
            1 => cpu.gs_base = value,
            2 => (cpu.cs_base, cpu.bitness) = (value, input.choose(&[64, 32, 16])),
            3 => cpu.idt.base = value,
            4 => cpu.gdt.base = value,
            5 => (cpu.ldt.base, cpu.ldt.limit) = (value, input.number() as u32),
            6 => cpu.paging.cr4 = value,
            _ => {
                _ = vcpu
                    .msrs
                    .insert(input.choose(&[MSR_LSTAR, MSR_CSTAR]), value)
            }
        },
        6 => {
            let slot = PAGE_SIZE * input.below(16) + input.choose(&[0, 1, 2, 510, 511]) * 8;
            let entry = (input.below(16) << 12 | 7) ^ input.number();
            vcpu.physical().write(slot, &entry.to_le_bytes()).unwrap();
        }
        // These may fault.
        7 | 8 => _ = vcpu.linear().write(pointer(input), &value.to_le_bytes()),
        _ => {
            let len = input.below(32) as usize;
            _ = vcpu.linear().write(value, input.take(len));
        }
    }
}
