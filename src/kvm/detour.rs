// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Sends a vCPU into the translator's copy, and gives it its own state back.

use std::sync::LazyLock;

use kvm_bindings::{kvm_dtable, kvm_sregs};

use super::error::{Action, Error};
use super::port::{Change, Port};
use super::view::set_registers;
use crate::guest::{Cpu, Detour, Table};
use crate::spec::identity::Vendor;
use crate::spec::x86::{EFER_SCE, RFLAGS_IF, RFLAGS_RF};
use crate::sys::cpuid;
use crate::trace::Watch;

const TSS_BUSY: u8 = 2;

static IS_AMD: LazyLock<bool> = LazyLock::new(|| cpuid(0).ebx == Vendor::Amd.signature()[0]);

/// Returns the system registers that the vCPU had, and the breakpoint that ends the detour.
pub(super) fn start(detour: &Detour, port: &mut dyn Port) -> (kvm_sregs, Watch) {
    let regs = port.regs_mut();
    // KVM sends no asynchronous page fault while interrupts are closed.
    (regs.rip, regs.rflags) = (detour.rip, regs.rflags & !(RFLAGS_IF | RFLAGS_RF));
    let sregs = port.sregs_mut();
    // KVM never clears a bit here, and would take one as an interrupt to deliver again.
    sregs.interrupt_bitmap = [0; 4];
    let own = *sregs;
    let table = |table: Table| kvm_dtable {
        base: table.base,
        limit: table.limit as u16,
        ..kvm_dtable::default()
    };
    (sregs.cr3, sregs.idt, sregs.gdt) = (detour.cr3, table(detour.idt), table(detour.gdt));
    (sregs.tr.base, sregs.tr.limit, sregs.tr.g) = (detour.tss.base, detour.tss.limit, 0);
    // No copy has a SYSCALL, but a program can jump into the middle of an instruction.
    sregs.efer &= !EFER_SCE;
    let watch = Watch {
        needed: [Some(detour.handler), None, None],
        block_interrupts: true,
        ..Watch::default()
    };
    (own, watch)
}

/// Gives the vCPU its `own` system registers, and the others of `cpu`. Unless it has `arrived` at the
/// breakpoint, it may have stopped on the way to an exception, which was the copy's.
pub(super) fn end(
    mut own: kvm_sregs,
    cpu: &Cpu,
    arrived: bool,
    port: &mut dyn Port,
) -> Result<(), Error> {
    if *IS_AMD {
        // kvm-amd reports every TSS as busy, and QEMU refuses port I/O from ring 3 with a busy one.
        own.tr.type_ &= !TSS_BUSY;
    }
    *port.sregs_mut() = own;
    set_registers(port.regs_mut(), cpu);
    if !arrived && port.has_exception() {
        let mut events = port.events().action("read the pending events")?;
        events.exception = Default::default();
        // The other fields that a flag governs stay as they are.
        events.flags = 0;
        port.apply(Change::Events(&events))
            .action("withdraw an exception")?;
    }
    Ok(())
}
