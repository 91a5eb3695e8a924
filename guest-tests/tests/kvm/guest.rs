// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest: a long-mode loop that calls whatever code a test hands it, and counts its exceptions.
//!
//! Linear addresses are physical. R15 points at the vCPU's own page.

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use vm_memory::bitmap::AtomicBitmap;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

/// The machine code for these lines of assembly. They may use the labels 2 to 7.
macro_rules! code {
    ($($line:literal),* $(,)?) => {{
        let (start, end): (*const u8, *const u8);
        // SAFETY: the lines become read-only data, and only the bounds of that are computed here.
        unsafe {
            std::arch::asm!(
                ".pushsection .rodata", "8:", $($line,)* "9:", ".popsection",
                "lea {}, [rip + 8b]", "lea {}, [rip + 9b]", out(reg) start, out(reg) end,
            );
            std::slice::from_raw_parts(start, end.offset_from_unsigned(start))
        }
    }};
}

pub type Memory = GuestMemoryMmap<AtomicBitmap>;

pub const MEMORY_SIZE: usize = 0x20_0000;
const PML4: u64 = 0x1000;
const PDPT: u64 = 0x2000;
const GDT: u64 = 0x3000;
const TSS: u64 = 0x3800;
pub const IDT: u64 = 0x4000;
/// Sixteen bytes for each vector.
pub const STUBS: u64 = 0x5000;
const LOOP: u64 = 0x6000;
/// Calls the code at RBX in ring 3.
pub const CALL_USER: u64 = 0x6100;
const ON_GP: u64 = 0x6200;
const ON_DB: u64 = 0x6300;
const ON_EXIT: u64 = 0x6400;
const ON_OTHER: u64 = 0x6500;
/// Each vCPU has 64 KiB from here: its page, and its stacks.
const OWN: u64 = 0x1_0000;
/// Each vCPU has 256 KiB from here for the tests' code.
pub const CODE: u64 = 0x4_0000;
/// Left to the tests.
pub const DATA: u64 = 0x10_0000;

/// The offsets, in a vCPU's page, of RAX, RCX, RDX, RBX and the address to call.
pub const ARGUMENTS: u64 = 0;
/// Of the bits that DR6 has had at any #DB.
pub const SEEN_DR6: u64 = 0x30;
/// Of a count for each vector.
pub const TAKEN: u64 = 0x100;

pub const DB: u8 = 1;
pub const NMI: u8 = 2;
pub const GP: u8 = 13;
/// `int 0x80` ends a call in ring 3.
const EXIT: u8 = 0x80;

pub fn own_page(vcpu: u64) -> u64 {
    OWN * (vcpu + 1)
}

pub fn write(memory: &Memory, address: u64, bytes: &[u8]) {
    memory.write_slice(bytes, GuestAddress(address)).unwrap();
}

pub fn write_words(memory: &Memory, address: u64, words: &[u64]) {
    let bytes = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    write(memory, address, &bytes);
}

/// Writes an IDT at `table`, and at `stubs` its handlers, which count their vector.
pub fn write_idt(memory: &Memory, table: u64, stubs: u64) {
    for vector in 0..=u8::MAX {
        let (stub, count) = (
            stubs + 16 * u64::from(vector),
            TAKEN as u32 + 8 * u32::from(vector),
        );
        let rest = match vector {
            DB => ON_DB,
            GP => ON_GP,
            EXIT => ON_EXIT,
            _ => ON_OTHER,
        };
        // inc qword ptr [r15 + count]; jmp rest
        let jump = (rest.wrapping_sub(stub + 12) as u32).to_le_bytes();
        write(
            memory,
            stub,
            &[
                &[0x49, 0xff, 0x87],
                &count.to_le_bytes()[..],
                &[0xe9],
                &jump,
            ]
            .concat(),
        );
        let gate = stub >> 16 << 48 | 0xee << 40 | 0x08 << 16 | stub & 0xffff;
        write_words(memory, table + 16 * u64::from(vector), &[gate, 0]);
    }
}

pub fn load(memory: &Memory) {
    write_words(memory, PML4, &[PDPT | 7]);
    write_words(
        memory,
        PDPT,
        &[0, 1, 2, 3].map(|gibibyte| gibibyte << 30 | 0x87),
    );
    let [code, data] = [0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
    write_words(
        memory,
        GDT,
        &[0, code, data, code | 3 << 45, data | 3 << 45],
    );
    // Only the first vCPU enters ring 3.
    write_words(memory, TSS + 4, &[own_page(0) + 0x8000]);
    write_idt(memory, IDT, STUBS);
    let main = code!(
        "2: out 0x10, al",
        "mov rax, [r15]; mov rcx, [r15 + 8]; mov rdx, [r15 + 16]; mov rbx, [r15 + 24]",
        "call [r15 + 32]",
        "mov [r15], rax; mov [r15 + 16], rdx",
        "jmp 2b",
    );
    // The tracer watches only one IRETQ, so every way back jumps to that of ON_OTHER.
    let call_user = code!(
        "mov [r15 + 40], rsp; lea rsi, [r15 + 0x4000]",
        "push 0x23; push rsi; push 0x202; push 0x1b; push rbx; push 0x6500; ret",
    );
    // Every instruction that faults here has two bytes.
    let on_gp = code!("add rsp, 8; add qword ptr [rsp], 2; push 0x6500; ret");
    let on_db = code!(
        "push rax; mov rax, dr6; or [r15 + 0x30], rax; mov eax, 0xffff0ff0; mov dr6, rax; pop rax",
        "or dword ptr [rsp + 16], 0x10000; push 0x6500; ret",
    );
    write(memory, LOOP, main);
    write(memory, CALL_USER, call_user);
    write(memory, ON_GP, on_gp);
    write(memory, ON_DB, on_db);
    write(memory, ON_EXIT, code!("mov rsp, [r15 + 40]; sti; ret"));
    write(memory, ON_OTHER, code!("iretq"));
}

/// Makes RAM the kernel's own, and marks it accessed and dirty.
pub fn keep_ram_from_ring_3(memory: &Memory) {
    write_words(memory, PML4, &[PDPT | 0x23]);
    write_words(memory, PDPT, &[0xe3]);
}

/// Points vCPU `id` at the loop, with interrupts open.
pub fn enter(vcpu: &VcpuFd, id: u64) {
    let mut sregs = vcpu.get_sregs().unwrap();
    let segment = |selector, type_, s, l| kvm_segment {
        selector,
        type_,
        s,
        l,
        present: 1,
        g: 1,
        limit: u32::MAX,
        ..Default::default()
    };
    let table = |base, limit| kvm_dtable {
        base,
        limit,
        ..Default::default()
    };
    (sregs.cs, sregs.ss) = (segment(0x08, 11, 1, 1), segment(0x10, 3, 1, 0));
    sregs.tr = segment(0, 11, 0, 0);
    sregs.tr.base = TSS;
    (sregs.gdt, sregs.idt) = (table(GDT, 39), table(IDT, 0xfff));
    // Protected mode, paging, PAE, SSE and long mode.
    (sregs.cr0, sregs.cr3, sregs.cr4, sregs.efer) = (0x8001_0031, PML4, 0x220, 0x500);
    vcpu.set_sregs(&sregs).unwrap();
    let regs = kvm_regs {
        rip: LOOP,
        rsp: own_page(id) + 0xc000,
        r15: own_page(id),
        rflags: 0x202,
        ..Default::default()
    };
    vcpu.set_regs(&regs).unwrap();
}
