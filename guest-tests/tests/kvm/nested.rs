// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest that runs a hypervisor of its own.

use vm_pmu::Counters;

use crate::guest::{self, DATA, IDT};
use crate::machine::{CYCLES, EVTSEL0, PMC0, cpu};

const VMCB: u64 = DATA - 0x1000;
const HOST_SAVE_AREA: u64 = DATA - 0x2000;
const INNER_CODE: u64 = DATA - 0x3000;
const EFER: u32 = 0xc000_0080;
const EFER_SVM_LONG_MODE: u64 = 0x1500;
const VM_HSAVE_PA: u32 = 0xc001_0117;

kvm_tests!(
    /// The inner guest's addresses are not the VM's, so no record may be written through them.
    fn its_time_counts_but_it_is_never_sampled() {
        let mut cpu = cpu(Counters::Clock);
        let sregs = cpu.fd.get_sregs().unwrap();
        // The layout is in the AMD64 manual, volume 2, appendix B.
        for (offset, words) in [
            // Intercept VMRUN and VMMCALL, and use address space 1.
            (0x10, &[3][..]),
            (0x58, &[1]),
            // CS and SS.
            (0x410, &[0xffff_ffff_0a9b_0008, 0, 0xffff_ffff_0c93_0010, 0]),
            (0x460, &[u64::from(sregs.gdt.limit) << 32, sregs.gdt.base]),
            (0x480, &[0xfff << 32, IDT]),
            (0x4d0, &[EFER_SVM_LONG_MODE]),
            // CR4, CR3, CR0, DR7, DR6, RFLAGS and RIP.
            (
                0x548,
                &[
                    sregs.cr4,
                    sregs.cr3,
                    sregs.cr0,
                    0x400,
                    0xffff_0ff0,
                    2,
                    INNER_CODE,
                ],
            ),
        ] {
            guest::write_words(&cpu.memory, VMCB + offset, words);
        }
        guest::write(
            &cpu.memory,
            INNER_CODE,
            code!("2: dec rcx; jnz 2b; vmmcall"),
        );
        cpu.wrmsr(EFER, EFER_SVM_LONG_MODE);
        cpu.wrmsr(VM_HSAVE_PA, HOST_SAVE_AREA);
        cpu.wrmsr(EVTSEL0 + 1, CYCLES);
        cpu.record_every(CYCLES, 100_000);

        let (before, kicks) = (cpu.rdpmc(0, 1).unwrap(), cpu.pmu.stats().exits.kick);
        cpu.call(0, code!("vmrun rax; stgi"), 50_000_000, VMCB);
        assert_eq!(cpu.word(VMCB + 0x70), 0x81, "it exits with VMMCALL");
        assert!(cpu.pmu.stats().exits.kick > kicks + 3);
        assert!(cpu.rdmsr(PMC0 + 1) > before + 10_000_000);
        assert!(cpu.records().iter().all(|ip| ip >> 12 != INNER_CODE >> 12));
        let records = cpu.records().len();
        cpu.spin_until(|cpu| cpu.records().len() > records);
    }
);
