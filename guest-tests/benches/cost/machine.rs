// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A VM without an operating system, whose one vCPU runs a loop in ring 0.

use kvm_bindings::{
    KVM_CAP_X86_USER_SPACE_MSR, KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_USE_HW_BP, KVM_MAX_CPUID_ENTRIES,
    KVM_MSR_EXIT_REASON_FILTER, kvm_enable_cap, kvm_guest_debug, kvm_regs,
    kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VcpuFd, VmFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vm_pmu::{Config, Counters, Host, Model, VmPmu};

const PML4: u64 = 0x1000;
const IDT: u64 = 0x4000;
const GP_HANDLER: u64 = 0x5000;
const CODE: u64 = 0x6000;
/// From here on, memory is the loop's own.
pub const DATA: u64 = 0x8000;
const MEMORY: usize = 0x2_0000;

/// Machine code that writes each MSR once, and then repeats `body` for ever.
pub fn program(msrs: &[(u32, u64)], body: &[u8]) -> Vec<u8> {
    let mut code: Vec<_> = (msrs.iter().flat_map(|&(index, value)| wrmsr(index, value))).collect();
    code.extend(body);
    // jmp body
    code.extend([0xeb, (body.len() as u8 + 2).wrapping_neg()]);
    code
}

pub fn wrmsr(index: u32, value: u64) -> Vec<u8> {
    let mov = |opcode: u8, value: u32| [&[opcode][..], &value.to_le_bytes()].concat();
    let (eax, edx) = (mov(0xb8, value as u32), mov(0xba, (value >> 32) as u32));
    [mov(0xb9, index), eax, edx, vec![0x0f, 0x30]].concat()
}

pub struct Machine {
    vm: VmFd,
    pub memory: GuestMemoryMmap,
}

impl Machine {
    pub fn new(kvm: &Kvm, code: &[u8]) -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY)]).unwrap();
        let vm = kvm.create_vm().unwrap();
        vm.create_irq_chip().unwrap();
        let region = kvm_userspace_memory_region {
            memory_size: MEMORY as u64,
            userspace_addr: memory.get_host_address(GuestAddress(0)).unwrap() as u64,
            ..Default::default()
        };
        // SAFETY: the region is all of `memory`, and no caller runs a vCPU beyond the machine's life.
        unsafe { vm.set_user_memory_region(region) }.unwrap();
        memory.write_slice(code, GuestAddress(CODE)).unwrap();
        let machine = Self { vm, memory };
        // One writable 2 MiB page, and the gate for #GP.
        machine.poke(PML4, (PML4 + 0x1000) | 3);
        machine.poke(PML4 + 0x1000, (PML4 + 0x2000) | 3);
        machine.poke(PML4 + 0x2000, 0x83);
        machine.poke(IDT + 13 * 16, 0x8e00_0008_0000 | GP_HANDLER);
        machine
    }

    pub fn poke(&self, address: u64, word: u64) {
        self.memory.write_obj(word, GuestAddress(address)).unwrap();
    }

    pub fn add_pmu(&self, kvm: &Kvm, host: &Host) -> VmPmu {
        let mut config = Config::default();
        (config.model, config.counters) = (Some(Model::Spr), Some(Counters::Clock));
        let cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).unwrap();
        let pmu = VmPmu::new(host, &self.vm, &cpuid, &config).unwrap();
        pmu.install_msr_filter(&self.vm).unwrap();
        pmu
    }

    /// Makes the eight MSRs from `first` on exit, in a machine without a PMU.
    pub fn filter_msrs(&self, first: u32) {
        let exits = kvm_enable_cap {
            cap: KVM_CAP_X86_USER_SPACE_MSR,
            args: [KVM_MSR_EXIT_REASON_FILTER.into(), 0, 0, 0],
            ..Default::default()
        };
        self.vm.enable_cap(&exits).unwrap();
        let range = MsrFilterRange {
            flags: MsrFilterRangeFlags::READ | MsrFilterRangeFlags::WRITE,
            base: first,
            msr_count: 8,
            bitmap: &[0; 8],
        };
        (self
            .vm
            .set_msr_filter(MsrFilterDefaultAction::ALLOW, &[range]))
        .unwrap();
    }

    pub fn add_vcpu(&self, kvm: &Kvm) -> VcpuFd {
        let vcpu = self.vm.create_vcpu(0).unwrap();
        let cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).unwrap();
        vcpu.set_cpuid2(&cpuid).unwrap();
        let mut sregs = vcpu.get_sregs().unwrap();
        (sregs.cs.selector, sregs.cs.base, sregs.cs.l) = (8, 0, 1);
        (sregs.idt.base, sregs.idt.limit) = (IDT, 0xfff);
        (sregs.cr0, sregs.cr3, sregs.cr4, sregs.efer) = (0x8000_0031, PML4, 0x20, 0x500);
        vcpu.set_sregs(&sregs).unwrap();
        let regs = kvm_regs {
            rip: CODE,
            rflags: 2,
            ..Default::default()
        };
        vcpu.set_regs(&regs).unwrap();
        vcpu
    }
}

/// Sets the breakpoint that a PMU needs to catch RDPMC.
pub fn set_breakpoint(vcpu: &VcpuFd) {
    let mut setup = kvm_guest_debug {
        control: KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_USE_HW_BP,
        ..Default::default()
    };
    (setup.arch.debugreg[0], setup.arch.debugreg[7]) = (GP_HANDLER, 0x402);
    vcpu.set_guest_debug(&setup).unwrap();
}
