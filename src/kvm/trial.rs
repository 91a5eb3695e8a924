// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A throwaway VM that runs a few known instructions, to see what this host really does.

use std::time::{Duration, Instant};

use kvm_bindings::{
    CpuId, KVM_CAP_SET_GUEST_DEBUG2, KVM_GUESTDBG_BLOCKIRQ, KVM_MAX_CPUID_ENTRIES,
    KVM_MSR_EXIT_REASON_FILTER, kvm_dtable, kvm_regs, kvm_segment, kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, SyncReg, VcpuExit, VcpuFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use super::cpuid::{cpuid_of, leaves_of};
use super::debug::stopping_at;
use super::entries::Entries;
use super::error::{Action, Error};
use super::setup::{disable_kvm_pmu, filter_msrs};
use crate::device::{Backing, Features, Profile};
use crate::sample::CounterId;
use crate::spec::intel::RDPMC_FIXED;
use crate::spec::models::Model;
use crate::spec::x86::{CR4_PCE, PTE_LARGE, PTE_PRESENT, PTE_USER, PTE_WRITABLE, VECTOR_GP};

const MEMORY: usize = 0x1_0000;
const PML4: u64 = 0x1000;
const PDPT: u64 = 0x2000;
const PD: u64 = 0x3000;
const GDT: u64 = 0x4000;
const IDT: u64 = 0x5000;
const STACK: u64 = 0x7000;
const GP_HANDLER: u64 = 0x8000;
pub(super) const CODE: u64 = 0x9000;
pub(super) const DATA: u64 = 0xa000;
/// A new vCPU's task state is at address zero, and holds ring 0's stack pointer here.
const TSS_RSP0: u64 = 4;

const RDPMC: [u8; 2] = [0x0f, 0x33];
const CODE_SELECTOR: u16 = 8;
const GLOBAL_STATUS: u32 = 0x38e;

/// What KVM supports, with counters in leaf 0xA as every Intel guest will have them.
///
/// A kvm-intel whose own PMU cannot be switched off answers RDPMC for just the counters in that leaf.
fn cpuid_with_counters(kvm: &Kvm) -> Result<CpuId, Error> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES);
    let mut leaves = leaves_of(&supported.action("read the CPUID that KVM supports")?);
    let backing = Backing {
        features: Features::default(),
        general_counters: CounterId::MAX_GENERAL,
    };
    Profile::new(Model::Srf.identity(), backing).patch_cpuid(&mut leaves, false);
    cpuid_of(&leaves)
}

/// A 64-bit vCPU in ring 0, without interrupts and without KVM's PMU.
pub(super) struct Trial {
    vcpu: VcpuFd,
    // Dropped after the vCPU, which is what keeps the VM alive.
    memory: GuestMemoryMmap,
}

impl Trial {
    pub(super) fn new(kvm: &Kvm) -> Result<Self, Error> {
        let flags = kvm.check_extension_raw(KVM_CAP_SET_GUEST_DEBUG2.into());
        if flags.max(0).cast_unsigned() & KVM_GUESTDBG_BLOCKIRQ == 0 {
            return Err(Error::Unsupported {
                problem: "KVM cannot block interrupts for a debugger",
                cure: "use a newer host kernel",
            });
        }
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY)]);
        let memory = memory
            .map_err(std::io::Error::other)
            .action("allocate the probe's memory")?;
        let vm = kvm.create_vm().action("create the probe's VM")?;
        disable_kvm_pmu(&vm)?;
        let range = GLOBAL_STATUS..GLOBAL_STATUS + 1;
        filter_msrs(&vm, &[range], KVM_MSR_EXIT_REASON_FILTER)?;
        let base = memory.get_host_address(GuestAddress(0));
        let region = kvm_userspace_memory_region {
            memory_size: MEMORY as u64,
            userspace_addr: base.map_err(std::io::Error::other).action("map memory")? as u64,
            ..kvm_userspace_memory_region::default()
        };
        // SAFETY: the region is all of `memory`, which outlives the only vCPU.
        unsafe { vm.set_user_memory_region(region) }.action("map the probe's memory")?;
        let vcpu = vm.create_vcpu(0).action("create the probe's vCPU")?;
        // KVM refuses long mode to a vCPU whose CPUID lacks it.
        vcpu.set_cpuid2(&cpuid_with_counters(kvm)?)
            .action("set the probe's CPUID")?;
        let trial = Self { vcpu, memory };
        trial.enter_long_mode()?;
        Ok(trial)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        let written = self.memory.write_slice(bytes, GuestAddress(address));
        written
            .map_err(std::io::Error::other)
            .action("fill the probe's memory")
    }

    fn enter_long_mode(&self) -> Result<(), Error> {
        let link = PTE_PRESENT | PTE_WRITABLE | PTE_USER;
        let interrupt_gate = 0x8e << 40 | u64::from(CODE_SELECTOR) << 16 | GP_HANDLER;
        for (address, word) in [
            (TSS_RSP0, STACK),
            (PML4, PDPT | link),
            (PDPT, PD | link),
            (PD, link | PTE_LARGE),
            (GDT + u64::from(CODE_SELECTOR), 0x00af_9b00_0000_ffff),
            (IDT + 16 * u64::from(VECTOR_GP), interrupt_gate),
        ] {
            self.write(address, &word.to_le_bytes())?;
        }
        // hlt
        self.write(GP_HANDLER, &[0xf4])?;

        let mut sregs = self.vcpu.get_sregs().action("read the probe's registers")?;
        let table = |base| kvm_dtable {
            base,
            limit: 0xfff,
            ..kvm_dtable::default()
        };
        (sregs.gdt, sregs.idt) = (table(GDT), table(IDT));
        sregs.cs = kvm_segment {
            selector: CODE_SELECTOR,
            base: 0,
            l: 1,
            ..sregs.cs
        };
        // Protected mode, paging, PAE and long mode.
        (sregs.cr0, sregs.cr3, sregs.cr4, sregs.efer) = (0x8000_0031, PML4, 0x20, 0x500);
        self.vcpu
            .set_sregs(&sregs)
            .action("set the probe's registers")
    }

    fn load(&self, code: &[u8], rcx: u32) -> Result<(), Error> {
        self.write(CODE, code)?;
        let regs = kvm_regs {
            rip: CODE,
            rsp: STACK,
            rcx: rcx.into(),
            rflags: 2,
            ..kvm_regs::default()
        };
        self.vcpu
            .set_regs(&regs)
            .action("set the probe's registers")
    }

    fn run<T>(&mut self, judge: impl Fn(VcpuExit) -> T) -> Result<T, Error> {
        loop {
            match self.vcpu.run() {
                Err(error) if error.errno() == libc::EINTR => {}
                exit => return exit.map(judge).action("run the probe's vCPU"),
            }
        }
    }

    /// KVM's count of the entries to this vCPU, if it has one.
    pub(super) fn entries(&self) -> Option<Entries> {
        Entries::open(&self.vcpu).ok()
    }

    /// Puts the vCPU in ring 3, at the start of `code`.
    pub(super) fn start_in_ring_3(&self, code: &[u8], regs: kvm_regs) -> Result<(), Error> {
        self.write(CODE, code)?;
        self.vcpu
            .set_guest_debug(&stopping_at(GP_HANDLER))
            .action("set a breakpoint")?;
        self.enter_ring_3(kvm_regs { rip: CODE, ..regs })
    }

    fn enter_ring_3(&self, regs: kvm_regs) -> Result<(), Error> {
        let vcpu = &self.vcpu;
        let mut sregs = vcpu.get_sregs().action("read the probe's registers")?;
        sregs.ss = kvm_segment {
            selector: 2 * CODE_SELECTOR,
            ..sregs.ds
        };
        for segment in [&mut sregs.cs, &mut sregs.ss] {
            (segment.selector, segment.dpl) = (segment.selector | 3, 3);
        }
        sregs.cr4 |= CR4_PCE;
        // Ring 3 may use I/O ports.
        let rflags = 0x3002;
        (vcpu.set_sregs(&sregs))
            .and_then(|()| vcpu.set_regs(&kvm_regs { rflags, ..regs }))
            .action("set the probe's registers")
    }

    /// Runs a vCPU in ring 3 up to its next OUT. It skips each RDPMC, by the device's own trap.
    pub(super) fn lap(&mut self) -> Result<(), Error> {
        let astray = || Error::Unsupported {
            problem: "the probe's guest did not reach the end of its loop",
            cure: "use a stock host kernel",
        };
        let is_trap = |exit: VcpuExit| match exit {
            VcpuExit::IoOut(..) => Ok(false),
            VcpuExit::Debug(_) => Ok(true),
            _ => Err(astray()),
        };
        while self.run(is_trap)?? {
            let regs = self.vcpu.get_regs().action("read the probe's registers")?;
            // The error code, RIP, CS, the flags and RSP.
            let frame = self.memory.read_obj::<[u64; 5]>(GuestAddress(regs.rsp));
            let [_, rip, _, _, rsp] = frame.map_err(|_| astray())?;
            if self.memory.read_obj(GuestAddress(rip)).ok() != Some(RDPMC) {
                return Err(astray());
            }
            let rip = rip + RDPMC.len() as u64;
            self.enter_ring_3(kvm_regs { rip, rsp, ..regs })?;
        }
        Ok(())
    }

    /// Checks that RDPMC can be caught, for a general counter and for a fixed one.
    pub(super) fn check_rdpmc(&mut self) -> Result<(), Error> {
        self.check_rdpmc_of(0)?;
        self.check_rdpmc_of(RDPMC_FIXED << 16)
    }

    fn check_rdpmc_of(&mut self, counter: u32) -> Result<(), Error> {
        // rdpmc; hlt
        self.load(&[0x0f, 0x33, 0xf4], counter)?;
        self.vcpu
            .set_guest_debug(&stopping_at(GP_HANDLER))
            .action("set a breakpoint")?;
        if self.run(|exit| matches!(exit, VcpuExit::Debug(debug) if debug.pc == GP_HANDLER))? {
            return Ok(());
        }
        let rip = self
            .vcpu
            .get_regs()
            .action("read the probe's registers")?
            .rip;
        Err(if rip > CODE {
            Error::Unsupported {
                problem: "KVM answers RDPMC itself although its PMU is off",
                cure: "use Linux 5.18 or later on an Intel host, and 6.6.30 or 6.9 on an AMD host",
            }
        } else {
            Error::Unsupported {
                problem: "a guest's hardware breakpoints do not fire, so RDPMC cannot be caught",
                cure: "if this host is emulated, use QEMU 10 or later",
            }
        })
    }

    /// Checks that MSRs reach userspace, and returns the median time of such a trap.
    pub(super) fn time_msr_trap(&mut self) -> Result<Duration, Error> {
        // 1: rdmsr; jmp 1b
        self.load(&[0x0f, 0x32, 0xeb, 0xfc], GLOBAL_STATUS)?;
        self.vcpu.set_sync_valid_reg(SyncReg::Register);
        self.vcpu.set_sync_valid_reg(SyncReg::SystemRegister);
        let mut times = [Duration::ZERO; 101];
        for time in &mut times {
            let start = Instant::now();
            if !self.run(|exit| matches!(exit, VcpuExit::X86Rdmsr(_)))? {
                return Err(Error::Unsupported {
                    problem: "KVM does not hand filtered MSRs to userspace",
                    cure: "use a stock host kernel",
                });
            }
            *time = start.elapsed();
        }
        times.sort();
        Ok(times[times.len() / 2])
    }
}
