// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The emulated host behaves like a real one where QEMU alone does not.

use vm_pmu::Counters;

use crate::guest::{DATA, STUBS, write};
use crate::machine::cpu;

/// The handler below has this number in it, as the offset of its count.
const VECTOR: u8 = 0x40;
const X2APIC_SELF_IPI: u64 = 0x83f;
const INTERRUPTS: u64 = 2000;

kvm_tests!(
    /// QEMU may deliver a vector again up to the guest's next exit, so the handler puts that off.
    fn an_interrupt_arrives_once() {
        let mut cpu = cpu(Counters::Clock);
        cpu.wrmsr(0x1b, 0xfee0_0d00);
        cpu.write_apic(0xf0, 0x1ff);
        // QEMU looks for its own interrupts after each POPF.
        let handler = code!(
            "inc qword ptr [r15 + 0x300]; push rax; push rcx; push rdx",
            "mov ecx, 10000; 2: pushfq; popfq; loop 2b",
            "mov ecx, 0x80b; xor eax, eax; xor edx, edx; wrmsr",
            "pop rdx; pop rcx; pop rax; iretq",
        );
        write(&cpu.memory, DATA, handler);
        let stub = STUBS + 16 * u64::from(VECTOR);
        write(&cpu.memory, stub, code!("push 0x100000; ret"));
        // An exit in the shadow of STI leaves KVM's request for an interrupt window standing. QEMU
        // then takes a lock whenever it looks, and is most often overtaken there.
        let send = code!("cli; wrmsr; push rbx; sti; cpuid; pop rbx");
        for _ in 0..INTERRUPTS {
            cpu.call(0, send, X2APIC_SELF_IPI, VECTOR.into());
        }
        assert_eq!(cpu.taken(VECTOR), INTERRUPTS);
    }
);
