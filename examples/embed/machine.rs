// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A VM with 64 KiB of memory, and a guest that counts ten overflows and reports them on a port.

use std::error::Error;

use kvm_bindings::{kvm_regs, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

const MEMORY_SIZE: usize = 0x1_0000;
const PML4: u64 = 0x1000;
const PDPT: u64 = 0x2000;
const GDT: u64 = 0x3000;
const IDT: u64 = 0x4000;
const CODE: u64 = 0x5000;
const HANDLER: u64 = CODE + 0x80;

std::arch::global_asm!(
    ".pushsection .rodata",
    ".macro write_msr index, low, high=0",
    "mov ecx, \\index; mov eax, \\low; mov edx, \\high; wrmsr",
    ".endm",
    ".globl GUEST",
    "GUEST:",
    // Enable the x2APIC, and count cycles with an interrupt. The handler starts each period.
    "write_msr 0x1b, 0xfee00d00",
    "write_msr 0x80f, 0x1ff",
    "write_msr 0x186, 0x53003c",
    "call 3f",
    "2: cmp ebx, 10; jb 2b",
    "mov eax, ebx; out 0x10, al",
    ".org GUEST + 0x80",
    "inc ebx; cmp ebx, 10; je 4f; call 3f",
    "4: iretq",
    // Clear the overflow, ask for an NMI, and overflow again after a million cycles.
    "3: write_msr 0x390, 1",
    "write_msr 0x834, 0x400",
    "write_msr 0x4c1, -1000000, 0xffff",
    "ret",
    ".org GUEST + 0x100",
    ".popsection",
);

unsafe extern "C" {
    safe static GUEST: [u8; 0x100];
}

/// Creates the VM, with the guest in its memory.
pub fn create(kvm: &Kvm) -> Result<(VmFd, GuestMemoryMmap), Box<dyn Error>> {
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY_SIZE)])?;
    for (address, word) in [
        (PML4, PDPT | 0x3),
        (PDPT, 0x83),
        (GDT + 8, 0x00af_9b00_0000_ffff),
        // The NMI's gate.
        (IDT + 32, 0x8e00_0008_0000 | HANDLER),
    ] {
        memory.write_obj(word, GuestAddress(address))?;
    }
    memory.write_slice(&GUEST, GuestAddress(CODE))?;

    let vm = kvm.create_vm()?;
    vm.create_irq_chip()?;
    let region = kvm_userspace_memory_region {
        memory_size: MEMORY_SIZE as u64,
        userspace_addr: memory.get_host_address(GuestAddress(0))? as u64,
        ..Default::default()
    };
    // SAFETY: the region is all of `memory`, which the caller keeps while the vCPU runs.
    unsafe { vm.set_user_memory_region(region) }?;
    Ok((vm, memory))
}

/// Puts `vcpu` in long mode, at the guest's first instruction.
pub fn point_at_guest(vcpu: &VcpuFd) -> Result<(), Box<dyn Error>> {
    let mut sregs = vcpu.get_sregs()?;
    (sregs.gdt.base, sregs.idt.base) = (GDT, IDT);
    (sregs.cs.selector, sregs.cs.base, sregs.cs.l) = (8, 0, 1);
    (sregs.cr0, sregs.cr3, sregs.cr4, sregs.efer) = (0x8000_0031, PML4, 0x20, 0x500);
    vcpu.set_sregs(&sregs)?;
    Ok(vcpu.set_regs(&kvm_regs {
        rip: CODE,
        rsp: MEMORY_SIZE as u64,
        rflags: 2,
        ..Default::default()
    })?)
}
