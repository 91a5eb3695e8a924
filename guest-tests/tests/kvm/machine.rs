// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A VMM that runs one exit at a time, and the guest's operations that tests share.

use std::sync::{Arc, LazyLock};
use std::thread;

use kvm_bindings::{
    CpuId, KVM_MAX_CPUID_ENTRIES, KVM_MP_STATE_RUNNABLE, kvm_debug_exit_arch, kvm_mp_state,
    kvm_userspace_memory_region,
};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};
use vm_pmu::{Claim, Config, Counters, Host, Model, VcpuPmu, VmPmu};

use crate::guest::{self, DATA, GP, MEMORY_SIZE, Memory};
use crate::harness::kvm;

// From the Intel SDM, volume 4.
pub const PMC0: u32 = 0x4c1;
pub const EVTSEL0: u32 = 0x186;
pub const PEBS_ENABLE: u32 = 0x3f1;
pub const DS_AREA: u32 = 0x600;
/// Selectors for both rings.
pub const CYCLES: u64 = 0x43_003c;
pub const INSTRUCTIONS: u64 = 0x43_00c0;
pub const INTERRUPT: u64 = 1 << 20;
/// A local APIC entry's delivery mode.
pub const AS_NMI: u32 = 4 << 8;

/// Where [`Cpu::record_every`] keeps its records, of 32 bytes each.
pub const RECORDS: u64 = DATA + 0x2000;

pub static HOST: LazyLock<Host> = LazyLock::new(|| Host::probe(&kvm()).unwrap());

pub fn supported_cpuid() -> CpuId {
    kvm().get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).unwrap()
}

/// For Sapphire Rapids.
pub fn config(counters: Counters) -> Config {
    let mut config = Config::default();
    (config.model, config.counters) = (Some(Model::Spr), Some(counters));
    config
}

/// Counts RCX down to zero.
pub fn spin() -> &'static [u8] {
    code!("2: dec rcx; jnz 2b")
}

pub struct Machine {
    pub vm: VmFd,
    pub pmu: VmPmu,
    pub memory: Arc<Memory>,
}

impl Machine {
    pub fn new(config: &Config) -> Self {
        let memory = Memory::from_ranges(&[(GuestAddress(0), MEMORY_SIZE)]).unwrap();
        guest::load(&memory);
        Self::with_memory(config, Arc::new(memory))
    }

    fn with_memory(config: &Config, memory: Arc<Memory>) -> Self {
        // A kick that is meant for an earlier VM's vCPU on this thread would interrupt the call.
        let vm = thread::spawn(|| kvm().create_vm()).join().unwrap().unwrap();
        let region = kvm_userspace_memory_region {
            memory_size: MEMORY_SIZE as u64,
            userspace_addr: memory.get_host_address(GuestAddress(0)).unwrap() as u64,
            ..Default::default()
        };
        // SAFETY: the region is all of `memory`, which every vCPU keeps alive.
        unsafe { vm.set_user_memory_region(region) }.unwrap();
        vm.create_irq_chip().unwrap();
        let pmu = VmPmu::new(&HOST, &vm, &supported_cpuid(), config).unwrap();
        pmu.install_msr_filter(&vm).unwrap();
        Self { vm, pmu, memory }
    }

    /// Creates a vCPU that waits for its first call, bound to this thread.
    pub fn cpu(&self, id: u64) -> Cpu {
        let mut cpu = self.blank_cpu(id);
        guest::enter(&cpu.fd, id);
        let mp_state = KVM_MP_STATE_RUNNABLE;
        cpu.fd.set_mp_state(kvm_mp_state { mp_state }).unwrap();
        cpu.finish();
        cpu
    }

    fn blank_cpu(&self, id: u64) -> Cpu {
        let (fd, mut cpuid) = (self.vm.create_vcpu(id).unwrap(), supported_cpuid());
        self.pmu.patch_cpuid(&mut cpuid).unwrap();
        for leaf in cpuid.as_mut_slice() {
            // SVM, whatever the model's vendor.
            leaf.ecx |= u32::from(leaf.function == 0x8000_0001) << 2;
        }
        fd.set_cpuid2(&cpuid).unwrap();
        let mut pmu = self.pmu.create_vcpu(&fd, self.memory.clone()).unwrap();
        pmu.bind_thread().unwrap();
        Cpu {
            fd,
            pmu,
            memory: self.memory.clone(),
            id,
            calls: 0,
        }
    }
}

/// The only vCPU of a new VM.
pub fn cpu(counters: Counters) -> Cpu {
    Machine::new(&config(counters)).cpu(0)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Pmu,
    Interrupted,
    /// The call has returned.
    Done,
    Debug(kvm_debug_exit_arch),
    /// An access to this MSR, which has been made to fault.
    Msr(u32),
}

pub struct Cpu {
    pub fd: VcpuFd,
    pub pmu: VcpuPmu<Arc<Memory>>,
    pub memory: Arc<Memory>,
    id: u64,
    calls: u64,
}

impl Cpu {
    pub fn step(&mut self) -> Exit {
        self.pmu.before_run(&mut self.fd).unwrap();
        let exit = self.fd.run();
        if self.pmu.handle_exit(&exit) == Claim::Mine {
            return Exit::Pmu;
        }
        let (index, error) = match exit {
            Err(error) if error.errno() == libc::EINTR => return Exit::Interrupted,
            Ok(VcpuExit::IoOut(..)) => return Exit::Done,
            Ok(VcpuExit::Debug(debug)) => return Exit::Debug(debug),
            Ok(VcpuExit::X86Rdmsr(read)) => (read.index, read.error),
            Ok(VcpuExit::X86Wrmsr(write)) => (write.index, write.error),
            exit => panic!("unexpected exit {exit:x?}"),
        };
        *error = 1;
        Exit::Msr(index)
    }

    /// Runs up to the next exit that a VMM would act on.
    pub fn run(&mut self) -> Exit {
        loop {
            match self.step() {
                Exit::Pmu | Exit::Interrupted => {}
                exit => return exit,
            }
        }
    }

    /// Runs the call to its end, and returns EDX:EAX.
    #[track_caller]
    pub fn finish(&mut self) -> u64 {
        assert_eq!(self.run(), Exit::Done);
        let [rax, rdx] = [0, 16].map(|offset| self.own(guest::ARGUMENTS + offset));
        rdx << 32 | rax & 0xffff_ffff
    }

    /// Completes the last exit, as a VMM does before it touches a vCPU.
    pub fn pause(&mut self) {
        self.fd.set_kvm_immediate_exit(1);
        assert_eq!(self.step(), Exit::Interrupted);
        self.fd.set_kvm_immediate_exit(0);
        self.pmu.settle(&mut self.fd).unwrap();
    }

    /// Sets up a call of `code` in `ring`, with `rcx`, and `value` in EDX:EAX. Returns its address.
    pub fn start(&mut self, ring: u8, code: &[u8], rcx: u64, value: u64) -> u64 {
        self.calls += 1;
        let address = guest::CODE * (self.id + 1) + self.calls % 0x400 * 0x100;
        let (entry, end) = match ring {
            0 => (address, code!("ret")),
            _ => (guest::CALL_USER, code!("int 0x80")),
        };
        guest::write(&self.memory, address, &[code, end].concat());
        let arguments = [value & 0xffff_ffff, rcx, value >> 32, address, entry];
        guest::write_words(&self.memory, guest::own_page(self.id), &arguments);
        address
    }

    #[track_caller]
    pub fn call(&mut self, ring: u8, code: &[u8], rcx: u64, value: u64) -> u64 {
        self.start(ring, code, rcx, value);
        self.finish()
    }

    pub fn word(&self, address: u64) -> u64 {
        self.memory.read_obj(GuestAddress(address)).unwrap()
    }

    pub fn own(&self, offset: u64) -> u64 {
        self.word(guest::own_page(self.id) + offset)
    }

    /// How often the guest has taken `vector`.
    pub fn taken(&self, vector: u8) -> u64 {
        self.own(guest::TAKEN + 8 * u64::from(vector))
    }

    /// The result of `code`, unless it raises #GP.
    pub fn attempt(&mut self, ring: u8, code: &[u8], ecx: u32, value: u64) -> Option<u64> {
        let faults = self.taken(GP);
        let result = self.call(ring, code, ecx.into(), value);
        (self.taken(GP) == faults).then_some(result)
    }

    #[track_caller]
    pub fn rdmsr(&mut self, index: u32) -> u64 {
        self.attempt(0, code!("rdmsr"), index, 0).unwrap()
    }

    #[track_caller]
    pub fn wrmsr(&mut self, index: u32, value: u64) {
        self.attempt(0, code!("wrmsr"), index, value).unwrap();
    }

    pub fn rdpmc(&mut self, ring: u8, counter: u32) -> Option<u64> {
        self.attempt(ring, code!("rdpmc"), counter, 0)
    }

    /// Sets CR4.PCE.
    pub fn allow_user_rdpmc(&mut self) {
        self.call(0, code!("mov rax, cr4; or eax, 0x100; mov cr4, rax"), 0, 0);
    }

    pub fn write_apic(&mut self, offset: u32, value: u32) {
        if self.rdmsr(0x1b) & 1 << 10 == 0 {
            let address = 0xfee0_0000 + u64::from(offset);
            self.call(0, code!("mov [rcx], eax"), address, value.into());
        } else {
            self.wrmsr(0x800 + offset / 16, value.into());
        }
    }

    /// Enables the local APIC, and sets its performance counter entry.
    pub fn route_pmi(&mut self, entry: u32) {
        self.write_apic(0xf0, 0x1ff);
        self.write_apic(0x340, entry);
    }

    /// Makes counter 0 overflow after `period` events.
    pub fn overflow_after(&mut self, selector: u64, period: u64) {
        self.wrmsr(EVTSEL0, 0);
        self.wrmsr(PMC0, (1 << 48) - period);
        self.wrmsr(EVTSEL0, selector);
    }

    /// Makes counter 0 write a PEBS record after each `period` events, with no interrupt.
    pub fn record_every(&mut self, selector: u64, period: u64) {
        let end = MEMORY_SIZE as u64;
        let area = [RECORDS, RECORDS, end, u64::MAX, (1 << 48) - period];
        guest::write_words(&self.memory, DATA + 0x20, &area);
        self.wrmsr(DS_AREA, DATA);
        self.wrmsr(PEBS_ENABLE, 1);
        self.overflow_after(selector, period);
    }

    /// The eventing instruction of each record.
    pub fn records(&self) -> Vec<u64> {
        let records = (RECORDS..self.word(DATA + 0x28)).step_by(32);
        records.map(|record| self.word(record + 8)).collect()
    }

    /// Keeps the guest busy in ring 3 until `done`.
    pub fn spin_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        while !done(self) {
            self.call(3, spin(), 20_000, 0);
        }
    }

    /// Saves the vCPU where it stands, and restores it in a new VM with the same memory.
    pub fn migrate(&mut self, config: &Config) {
        let state = postcard::to_stdvec(&self.pmu.save(&mut self.fd).unwrap()).unwrap();
        let mut new = Machine::with_memory(config, self.memory.clone()).blank_cpu(self.id);
        new.pmu
            .restore(&postcard::from_bytes(&state).unwrap())
            .unwrap();
        let (from, to) = (&self.fd, &new.fd);
        to.set_regs(&from.get_regs().unwrap()).unwrap();
        to.set_sregs(&from.get_sregs().unwrap()).unwrap();
        to.set_lapic(&from.get_lapic().unwrap()).unwrap();
        to.set_vcpu_events(&from.get_vcpu_events().unwrap())
            .unwrap();
        new.calls = self.calls;
        *self = new;
    }
}
