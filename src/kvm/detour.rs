// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Sends a vCPU into the translator's copy, and gives it its own state back.

use std::sync::LazyLock;

use kvm_bindings::kvm_sregs;

use super::error::{Action, Error};
use super::port::{Change, Port};
use super::view::{segment, set_registers, table_register};
use crate::guest::{Context, Descriptor, Detour};
use crate::sample::Ring;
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
    regs.rflags &= !(RFLAGS_IF | RFLAGS_RF);
    (regs.rip, regs.rsp) = (detour.rip, detour.rsp);
    let sregs = port.sregs_mut();
    // KVM never clears a bit here, and would take one as an interrupt to deliver again.
    sregs.interrupt_bitmap = [0; 4];
    let own = *sregs;
    (sregs.cr3, sregs.idt, sregs.gdt) = (
        detour.cr3,
        table_register(detour.idt),
        table_register(detour.gdt),
    );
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

/// Gives the vCPU its `own` system registers, and `context`. Unless it has `arrived` at the
/// breakpoint, it may have stopped on the way to an exception, which was the copy's.
pub(super) fn end(
    mut own: kvm_sregs,
    context: &Context,
    arrived: bool,
    port: &mut dyn Port,
) -> Result<(), Error> {
    if *IS_AMD {
        // kvm-amd reports every TSS as busy, and QEMU refuses port I/O from ring 3 with a busy one.
        own.tr.type_ &= !TSS_BUSY;
    }
    let [cs, ss] = context.selectors;
    if [own.cs.selector, own.ss.selector] != [cs, ss] {
        let [code, stack] = Descriptor::flat(Ring::of_selector(cs));
        (own.cs, own.ss) = (segment(cs, Some(code)), segment(ss, Some(stack)));
    }
    own.cr2 = context.cr2;
    *port.sregs_mut() = own;
    set_registers(port.regs_mut(), context.rip, &context.registers);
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
