// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A vCPU that behaves as KVM's documentation says, for tests that have no KVM.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::Arc;

use kvm_bindings::*;
use kvm_ioctls::{MsrExitReason, ReadMsrExit, VcpuExit, WriteMsrExit};

use super::config::Config;
use super::debug::INJECTIONS;
use super::doorbell::{self, Doorbell};
use super::host::Host;
use super::port::{Change, Port, REGS, SREGS};
use super::run_loop::{Claim, RunLoop};
use super::shared::Shared;
use super::view::{set_registers, table_register};
use crate::guest::Cpu;
use crate::sample::Ring;
use crate::spec::x86::VECTOR_DB;
use crate::testing::machine::machine;
use crate::testing::vcpu::FakeVcpu;

pub(super) const APIC_BASE: u32 = 0x1b;
pub(super) const LVTPC: u32 = 0x834;
/// DR6 with no cause in it.
pub(super) const DR6_IDLE: u64 = 0xffff_0ff0;

/// KVM's side of a vCPU.
#[derive(Default)]
pub(super) struct FakePort {
    run: Box<kvm_run>,
    copy: kvm_sync_regs,
    /// The registers that the guest has.
    pub(super) real: kvm_sync_regs,
    pub(super) debug_registers: kvm_debugregs,
    pub(super) msrs: HashMap<u32, u64>,
    pub(super) xapic: kvm_lapic_state,
    pub(super) guest_debug: kvm_guest_debug,
    /// The error with which `KVM_SET_GUEST_DEBUG` fails.
    pub(super) debug_errno: Option<i32>,
    pub(super) msr_writes: Vec<(u32, u64)>,
    pub(super) nmis: u32,
    pub(super) messages: Vec<kvm_msi>,
    pub(super) completions: u32,
}

impl FakePort {
    /// Writing the registers discards a pending exception.
    fn set_regs(&mut self, regs: kvm_regs) {
        (self.real.regs, self.real.events.exception.pending) = (regs, 0);
    }

    /// The address in a debug register of the host's, if that is enabled.
    pub(super) fn breakpoint(&self, number: usize) -> Option<u64> {
        let registers = self.guest_debug.arch.debugreg;
        (registers[7] >> (2 * number) & 3 != 0).then_some(registers[number])
    }

    #[cfg(all(test, feature = "tracer"))]
    pub(super) fn slot_of(&self, address: u64) -> Option<usize> {
        (0..4).find(|number| self.breakpoint(*number) == Some(address))
    }

    /// Gives the guest the registers of `cpu`.
    pub(super) fn load(&mut self, cpu: &Cpu) {
        set_registers(&mut self.real.regs, cpu.rip, &cpu.registers);
        let s = &mut self.real.sregs;
        s.cs.selector = if cpu.ring == Ring::User { 0x33 } else { 0x10 };
        (s.cs.l, s.cs.db) = ((cpu.bitness == 64).into(), (cpu.bitness == 32).into());
        let paging = cpu.paging;
        (s.cr0, s.cr3, s.cr4, s.efer) = (paging.cr0, paging.cr3, paging.cr4, paging.efer);
        (s.idt, s.gdt) = (table_register(cpu.idt), table_register(cpu.gdt));
    }

    /// The start of `KVM_RUN`.
    fn enter(&mut self) {
        let dirty = std::mem::take(&mut self.run.kvm_dirty_regs);
        if dirty & REGS != 0 {
            self.set_regs(self.copy.regs);
        }
        if dirty & SREGS != 0 {
            self.real.sregs = self.copy.sregs;
        }
    }

    /// Its end. A copy that nobody asked for is wiped, so that any use of it shows.
    fn leave(&mut self) {
        let asked = self.run.kvm_valid_regs & (REGS | SREGS) == REGS | SREGS;
        self.copy = if asked { self.real } else { Default::default() };
    }
}

impl Port for FakePort {
    fn run(&mut self) -> &mut kvm_run {
        &mut self.run
    }

    fn registers(&mut self) -> &mut kvm_sync_regs {
        &mut self.copy
    }

    fn events(&self) -> io::Result<kvm_vcpu_events> {
        Ok(self.real.events)
    }

    fn debug_registers(&self) -> io::Result<kvm_debugregs> {
        Ok(self.debug_registers)
    }

    fn msr(&self, index: u32) -> io::Result<Option<u64>> {
        Ok(self.msrs.get(&index).copied())
    }

    fn xapic(&self) -> io::Result<kvm_lapic_state> {
        Ok(self.xapic)
    }

    fn xmm(&self) -> Option<[u128; 16]> {
        Some([0; 16])
    }

    fn apply(&mut self, change: Change) -> io::Result<bool> {
        match change {
            Change::Msr(index, value) => {
                self.msr_writes.push((index, value));
                return Ok(self.msrs.get_mut(&index).map(|msr| *msr = value).is_some());
            }
            Change::Regs(regs) => self.set_regs(*regs),
            Change::Sregs(sregs) => self.real.sregs = *sregs,
            Change::DebugRegs(registers) => self.debug_registers = *registers,
            Change::GuestDebug(setup) => {
                let pending = &mut self.real.events.exception.pending;
                let raises = setup.control & INJECTIONS != 0;
                let busy = (raises && *pending != 0).then_some(libc::EBUSY);
                if let Some(errno) = self.debug_errno.or(busy) {
                    return Err(io::Error::from_raw_os_error(errno));
                }
                *pending |= u8::from(raises);
                self.guest_debug = *setup;
            }
            Change::Events(events) => self.real.events = *events,
            Change::Nmi => self.nmis += 1,
            Change::Msi(message) => self.messages.push(*message),
            Change::FetchRegisters => self.copy = self.real,
            Change::CompleteExit => {
                self.enter();
                self.completions += 1;
                self.leave();
            }
        }
        Ok(true)
    }
}

/// A VMM's loop around a [`FakePort`], in which the caller decides each exit.
pub(super) struct Vmm {
    pub(super) pmu: RunLoop,
    pub(super) port: FakePort,
    /// The guest's memory, and the registers that its next exit finds.
    pub(super) guest: FakeVcpu,
    doorbell: Arc<Doorbell>,
}

impl Vmm {
    /// A running guest whose x2APIC takes PMIs as NMIs. `config` has to name a model.
    pub(super) fn new(config: &Config) -> Self {
        let shared = Shared::new(&Host::without_pmu(), &CpuId::new(0).unwrap(), config);
        let page = File::options().read(true).write(true).open("/dev/zero");
        let doorbell = Doorbell::new(&page.unwrap()).unwrap();
        doorbell::install_handler(config.kick_signal).unwrap();
        let mut vmm = Self {
            pmu: RunLoop::new(Arc::new(shared.unwrap()), Arc::clone(&doorbell), 1_000_000),
            port: FakePort::default(),
            guest: machine(),
            doorbell,
        };
        vmm.port.real.sregs.apic_base = 0xfee0_0c00;
        let msrs = [
            (APIC_BASE, 0xfee0_0c00),
            (0x1a0, 0),
            (0x802, 0),
            (LVTPC, 0x400),
        ];
        vmm.port.msrs = vmm.guest.msrs.clone();
        vmm.port.msrs.extend(msrs);
        vmm.pmu.bind_thread().unwrap();
        vmm.resume();
        _ = vmm.interrupted();
        vmm
    }

    /// Goes round the loop, up to the guest's first instruction.
    pub(super) fn resume(&mut self) {
        let memory = &self.guest.memory;
        self.pmu.before_run(&mut self.port, || memory).unwrap();
        self.port.enter();
    }

    /// Ends a run, and leaves the exit unserved.
    pub(super) fn stop(&mut self, exit: Result<VcpuExit, i32>) -> Claim {
        self.port.real.events.exception.pending = 0;
        self.port.load(&self.guest.cpu);
        self.port.leave();
        self.pmu.handle_exit(&exit.map_err(kvm_ioctls::Error::new))
    }

    pub(super) fn exit(&mut self, exit: Result<VcpuExit, i32>) -> Claim {
        let claim = self.stop(exit);
        self.resume();
        claim
    }

    /// A run that ends without a signal of ours.
    pub(super) fn interrupted(&mut self) -> Claim {
        self.exit(Err(libc::EINTR))
    }

    pub(super) fn kick(&mut self) {
        self.doorbell.ring();
        assert_eq!(self.interrupted(), Claim::NotMine);
    }

    /// A debug exception, with the bits of `causes` set in DR6.
    pub(super) fn debug_exit(&mut self, causes: u64) -> Claim {
        self.exit(Ok(VcpuExit::Debug(kvm_debug_exit_arch {
            exception: VECTOR_DB.into(),
            dr6: DR6_IDLE | causes,
            ..kvm_debug_exit_arch::default()
        })))
    }

    /// Stops at RDMSR, or at a WRMSR of `value`.
    pub(super) fn stop_at_msr(&mut self, index: u32, value: Option<u64>) -> Claim {
        let (error, reason) = (&mut 0, MsrExitReason::Filter);
        let data = &mut 0;
        self.stop(Ok(match value {
            Some(data) => VcpuExit::X86Wrmsr(WriteMsrExit {
                error,
                reason,
                index,
                data,
            }),
            None => VcpuExit::X86Rdmsr(ReadMsrExit {
                error,
                reason,
                index,
                data,
            }),
        }))
    }

    /// The whole access. `None` if it faults, or is not the PMU's.
    pub(super) fn msr(&mut self, index: u32, value: Option<u64>) -> Option<u64> {
        let claim = self.stop_at_msr(index, value);
        self.resume();
        // SAFETY: the union's members are plain data, and it started as zeros.
        let answer = unsafe { self.port.run.__bindgen_anon_1.msr };
        (claim == Claim::Mine && answer.error == 0).then_some(answer.data)
    }
}
