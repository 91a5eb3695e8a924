// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A stopped KVM vCPU, as the device and the tracer see it.

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment, kvm_sync_regs};

use super::debug::Debug;
use super::port::Port;
use crate::guest::{Breakpoints, Cpu, Descriptor, Paging, Physical, Table, Vcpu};
use crate::sample::{Registers, Ring};

const MSR_TSC: u32 = 0x10;
const HLT: u8 = 0xf4;

/// The registers that KVM left in the run structure.
fn cpu_of(sync: &kvm_sync_regs) -> Cpu {
    let (r, s): (&kvm_regs, _) = (&sync.regs, &sync.sregs);
    let table = |table: &kvm_dtable| Table {
        base: table.base,
        limit: table.limit.into(),
    };
    let general = [
        r.rax, r.rcx, r.rdx, r.rbx, r.rsp, r.rbp, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11, r.r12,
        r.r13, r.r14, r.r15,
    ];
    Cpu {
        registers: Registers {
            general,
            rflags: r.rflags,
        },
        rip: r.rip,
        ring: Ring::of_selector(s.cs.selector),
        bitness: match (s.cs.l, s.cs.db) {
            (0, 0) => 16,
            (0, _) => 32,
            _ => 64,
        },
        selectors: [s.cs.selector, s.ss.selector],
        cs_base: if s.cs.l == 0 { s.cs.base } else { 0 },
        fs_base: s.fs.base,
        gs_base: s.gs.base,
        paging: Paging {
            cr0: s.cr0,
            cr3: s.cr3,
            cr4: s.cr4,
            efer: s.efer,
        },
        idt: table(&s.idt),
        gdt: table(&s.gdt),
        ldt: Table {
            base: s.ldt.base,
            limit: s.ldt.limit,
        },
        tss: s.tr.base,
        cr2: s.cr2,
    }
}

/// Gives the vCPU an instruction pointer, general registers and flags.
pub(super) fn set_registers(r: &mut kvm_regs, rip: u64, registers: &Registers) {
    [
        r.rax, r.rcx, r.rdx, r.rbx, r.rsp, r.rbp, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11, r.r12,
        r.r13, r.r14, r.r15,
    ] = registers.general;
    (r.rip, r.rflags) = (rip, registers.rflags);
}

pub(super) fn table_register(table: Table) -> kvm_dtable {
    kvm_dtable {
        base: table.base,
        limit: table.limit as u16,
        ..kvm_dtable::default()
    }
}

/// The register that loading `selector` would give.
pub(super) fn segment(selector: u16, descriptor: Option<Descriptor>) -> kvm_segment {
    let register = kvm_segment {
        selector,
        dpl: (selector & 3) as u8,
        unusable: u8::from(descriptor.is_none()),
        ..kvm_segment::default()
    };
    descriptor.map_or(register, |descriptor| kvm_segment {
        base: descriptor.base(),
        limit: descriptor.limit(),
        // Loading a segment marks it accessed.
        type_: descriptor.field(40, 4) | 1,
        s: descriptor.field(44, 1),
        present: 1,
        avl: descriptor.field(52, 1),
        l: descriptor.field(53, 1),
        db: descriptor.field(54, 1),
        g: descriptor.field(55, 1),
        ..register
    })
}

pub(super) struct View<'a> {
    port: &'a dyn Port,
    memory: &'a dyn Physical,
    cpu: Cpu,
    /// Whether no trace may start.
    off_limits: bool,
    breakpoints: Breakpoints,
}

impl<'a> View<'a> {
    pub(super) fn new(port: &'a mut dyn Port, memory: &'a dyn Physical) -> Self {
        let mut cpu = cpu_of(port.registers());
        let off_limits = port.is_elsewhere();
        if off_limits {
            // Outside long mode no address translates, so nothing is read or written.
            cpu.paging.efer = 0;
        }
        Self {
            port,
            memory,
            cpu,
            off_limits,
            breakpoints: Breakpoints::default(),
        }
    }

    /// Shows the tracer who else uses the debug registers. It does not start beside a debugger.
    pub(super) fn sharing(mut self, debug: &Debug) -> Self {
        self.off_limits |= debug.has_debugger();
        self.breakpoints = debug.guests();
        self
    }

    /// Whether the last instruction may have been a HLT.
    fn follows_halt(&self) -> bool {
        let (mut byte, before) = ([0], self.cpu.pc().wrapping_sub(1));
        let read = self.linear().read(before, &mut byte, Ring::Kernel);
        self.cpu.ring == Ring::Kernel && read.is_ok() && byte == [HLT]
    }
}

impl Vcpu for View<'_> {
    fn cpu(&self) -> &Cpu {
        &self.cpu
    }

    fn physical(&self) -> &dyn Physical {
        self.memory
    }

    fn msr(&self, index: u32) -> Option<u64> {
        self.port.msr(index).ok()?
    }

    fn xmm(&self) -> Option<[u128; 16]> {
        self.port.xmm()
    }

    fn tsc(&self) -> Option<u64> {
        self.msr(MSR_TSC)
    }

    fn breakpoints(&self) -> Breakpoints {
        self.breakpoints
    }

    fn is_traceable(&self) -> bool {
        !self.off_limits
            && !self.follows_halt()
            && self.port.events().is_ok_and(|events| {
                let exception = events.exception.injected | events.exception.pending;
                exception | events.interrupt.injected | events.nmi.injected == 0
            })
    }
}
