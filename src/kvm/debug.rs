// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The one owner of `KVM_SET_GUEST_DEBUG`.
//!
//! That call replaces all four of the guest's debug registers. They go, in this order, to the
//! embedder's debugger, the RDPMC trap, what the tracer needs, the guest's own breakpoints, and
//! what the tracer would like.

use std::io;

use kvm_bindings::{
    KVM_GUESTDBG_BLOCKIRQ, KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_INJECT_BP, KVM_GUESTDBG_INJECT_DB,
    KVM_GUESTDBG_SINGLESTEP, KVM_GUESTDBG_USE_HW_BP, kvm_debug_exit_arch, kvm_debugregs,
    kvm_guest_debug,
};

use super::error::{Action, Error};
use super::port::{Change, Port};
use crate::guest::{Breakpoint, Breakpoints, DEBUG_REGISTERS};
use crate::spec::x86::VECTOR_DB;
use crate::stats::Stats;
use crate::trace::Watch;
use crate::warnings::Warnings;

const DR6_HITS: u64 = 0xf;
pub(super) const DR6_BS: u64 = 1 << 14;
/// A bus lock, and a trap in a transaction. The processor *clears* these two bits.
const DR6_ACTIVE_LOW: u64 = 1 << 11 | 1 << 16;
/// Those two, general detect, single step and task switch.
const DR6_OTHER: u64 = DR6_ACTIVE_LOW | 7 << 13;
const DR7_FIXED: u64 = 1 << 10;
const ANY_ACCESS_TO_BYTE: u64 = 0b0011;
/// The flags that raise an exception once, and are no part of a setup.
pub(super) const INJECTIONS: u32 = KVM_GUESTDBG_INJECT_DB | KVM_GUESTDBG_INJECT_BP;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Owner {
    Embedder,
    Pmu,
    /// With the number that the guest knows the register by.
    Guest(usize),
}

type Slots = [Option<(Breakpoint, Owner)>; DEBUG_REGISTERS];

/// Shares one vCPU's debug registers.
#[derive(Default)]
pub(super) struct Debug {
    pub(super) watch: Watch,
    embedder: kvm_guest_debug,
    /// The guest's breakpoints, and whether each was enabled at the last look. A disabled one is
    /// kept until its address changes, as its task is probably just switched out.
    guest: [Option<(Breakpoint, bool)>; DEBUG_REGISTERS],
    /// The addresses in the guest's registers at the last look.
    addresses: [u64; DEBUG_REGISTERS],
    slots: Slots,
    displacing: bool,
    /// What KVM has been told.
    applied: Option<kvm_guest_debug>,
    /// The trap and the watch behind that, until the debugger's or the guest's breakpoints change.
    settled: Option<(Option<u64>, Watch)>,
    warnings: Warnings,
}

impl Debug {
    pub(super) fn new(warnings: Warnings) -> Self {
        Self {
            warnings,
            ..Self::default()
        }
    }

    pub(super) fn has_debugger(&self) -> bool {
        self.embedder.control & KVM_GUESTDBG_ENABLE != 0
    }

    /// Whether the vCPU has to run its own instructions, as a breakpoint may be set on any of them.
    pub(super) fn is_watched(&self) -> bool {
        self.has_debugger()
            || self.watch.block_interrupts
            || self.guests().iter().any(Option::is_some)
    }

    /// The guest's breakpoints that were enabled at the last look.
    pub(super) fn guests(&self) -> Breakpoints {
        self.guest
            .map(|known| Some(known.filter(|(_, enabled)| *enabled)?.0))
    }

    /// Whether the embedder's debugger is single-stepping.
    pub(super) fn is_stepping(&self) -> bool {
        self.embedder.control & KVM_GUESTDBG_SINGLESTEP != 0
    }

    pub(super) fn set_debugger(&mut self, setup: &kvm_guest_debug) -> Result<(), Error> {
        if embedder_slots(setup).iter().all(Option::is_some) {
            return Err(Error::DebugConflict(
                "RDPMC needs one of the four debug registers",
            ));
        }
        (self.embedder, self.settled) = (*setup, None);
        self.embedder.control &= !INJECTIONS;
        if !self.has_debugger() {
            self.embedder = kvm_guest_debug::default();
        }
        Ok(())
    }

    /// Whether `exit` is for the embedder's debugger.
    pub(super) fn is_embedders(&self, exit: &kvm_debug_exit_arch) -> bool {
        exit.exception != u32::from(VECTOR_DB)
            || self.is_stepping() && exit.dr6 & DR6_BS != 0
            || self.hits(exit.dr6).any(|owner| owner == Owner::Embedder)
    }

    fn hits(&self, dr6: u64) -> impl Iterator<Item = Owner> {
        let hit = move |(number, slot): (usize, Option<(_, Owner)>)| {
            Some(slot.filter(|_| dr6 >> number & 1 != 0)?.1)
        };
        self.slots.into_iter().enumerate().filter_map(hit)
    }

    /// Reads the guest's own debug registers, whose writes cause no exit.
    pub(super) fn learn(&mut self, port: &dyn Port, stats: &mut Stats) -> Result<(), Error> {
        let registers = port.debug_registers().action("read the debug registers")?;
        let late = self.take_in(&registers);
        if late > 0 {
            stats.guest_breakpoints_late += late;
            self.warnings.once(
                "the guest set a hardware breakpoint while its PMU was in use; one takes effect up \
                 to 30 ms late, unless its task has a perf event",
            );
        }
        Ok(())
    }

    /// The same just before the kernel returns to ring 3, which is in time for that ring's.
    pub(super) fn learn_in_time(&mut self, port: &dyn Port) -> Result<(), Error> {
        self.take_in(&port.debug_registers().action("read the debug registers")?);
        Ok(())
    }

    /// Returns how many breakpoints were enabled without being in effect.
    fn take_in(&mut self, registers: &kvm_debugregs) -> u64 {
        let overridden = self.slots.iter().any(Option::is_some);
        let mut late = 0;
        self.settled = None;
        for (number, known) in self.guest.iter_mut().enumerate() {
            let old = known.map(|(breakpoint, _)| breakpoint);
            let new = Breakpoint::enabled(&registers.db, registers.dr7, number);
            // A new address in a disabled register was in use at some time since the last look.
            let address = registers.db[number];
            let moved = std::mem::replace(&mut self.addresses[number], address) != address;
            let missed = if new.is_some() {
                new != old
            } else {
                moved && address != 0
            };
            late += u64::from(overridden && missed);
            let kept = old.filter(|old| old.address == address);
            *known = new.or(kept).map(|breakpoint| (breakpoint, new.is_some()));
        }
        late
    }

    /// The DR6 bits that the guest is owed for a debug exit, if the exit is owed to it at all.
    pub(super) fn guest_share(
        &mut self,
        dr6: u64,
        port: &dyn Port,
        stats: &mut Stats,
    ) -> Result<Option<u64>, Error> {
        if self.hits(dr6).any(|owner| owner != Owner::Pmu) {
            self.learn(port, stats)?;
        }
        Ok(self.share_of(dr6))
    }

    /// The causes in `dr6` that are the guest's own, each as a set bit.
    fn share_of(&self, dr6: u64) -> Option<u64> {
        let mut share = (dr6 ^ DR6_ACTIVE_LOW) & DR6_OTHER;
        for (slot, used) in self.slots.into_iter().enumerate() {
            if let Some((breakpoint, Owner::Guest(number))) = used
                && dr6 >> slot & 1 != 0
                && self.guest[number] == Some((breakpoint, true))
            {
                share |= 1 << number;
            }
        }
        // INT1 sets no bit.
        (share != 0 || self.hits(dr6).next().is_none()).then_some(share)
    }

    /// Raises #DB in the guest, with `share` in its DR6.
    pub(super) fn inject(&self, port: &mut dyn Port, share: u64) -> Result<(), Error> {
        let mut registers = port.debug_registers().action("read the debug registers")?;
        registers.dr6 = with_share(registers.dr6, share);
        port.apply(Change::DebugRegs(&registers))
            .action("write DR6")?;
        match self.raise(port, KVM_GUESTDBG_INJECT_DB) {
            // Another exception is on its way in, which outranks this one.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(()),
            result => result.action("raise a debug exception"),
        }
    }

    /// Raises the exception that one of [`INJECTIONS`] names, and leaves the setup as it is.
    pub(super) fn raise(&self, port: &mut dyn Port, injection: u32) -> io::Result<()> {
        let mut setup = self.applied.unwrap_or_default();
        setup.control |= injection;
        port.apply(Change::GuestDebug(&setup)).map(drop)
    }

    /// Whether a breakpoint that the guest would not hear of is set on the instruction at `pc`.
    pub(super) fn stops_at(&self, pc: u64) -> bool {
        self.slots.iter().flatten().any(|(breakpoint, owner)| {
            *breakpoint == Breakpoint::code(pc)
                && match owner {
                    Owner::Embedder => false,
                    Owner::Pmu => true,
                    Owner::Guest(number) => self.guest[*number].is_none_or(|(_, on)| !on),
                }
        })
    }

    /// Shares out the registers. Returns whether an enabled breakpoint of the guest's got none.
    fn assign(&mut self, trap: Option<u64>) -> bool {
        let mut slots = embedder_slots(&self.embedder);
        let mut place = |wish| {
            let fits = |slot: &&mut Option<_>| slot.is_none_or(|placed| placed == wish);
            slots
                .iter_mut()
                .find(fits)
                .map(|slot| *slot = Some(wish))
                .is_some()
        };
        let ours = |address| (Breakpoint::code(address), Owner::Pmu);
        let guests = |enabled| {
            let numbered = self.guest.into_iter().enumerate();
            numbered.filter_map(move |(number, known)| {
                Some((
                    known.filter(|(_, on)| *on == enabled)?.0,
                    Owner::Guest(number),
                ))
            })
        };
        let mut displaced = false;
        // Without a breakpoint of ours, KVM gives the guest its own.
        if trap.is_some() || self.watch != Watch::default() {
            for address in [trap].into_iter().chain(self.watch.needed).flatten() {
                place(ours(address));
            }
            if let Some(address) = self.watch.data {
                let condition = ANY_ACCESS_TO_BYTE;
                place((Breakpoint { address, condition }, Owner::Pmu));
            }
            let first = self.watch.guests_first.map(Owner::Guest);
            let foreseen = guests(true).filter(|(_, owner)| Some(*owner) == first);
            for wish in foreseen.chain(guests(true)) {
                displaced |= !place(wish);
            }
            for wish in guests(false).chain(self.watch.wanted.into_iter().flatten().map(ours)) {
                place(wish);
            }
        }
        self.slots = slots;
        displaced
    }

    /// Tells KVM, if anything has changed. `trap` is the address of the RDPMC trap.
    pub(super) fn apply(
        &mut self,
        port: &mut dyn Port,
        trap: Option<u64>,
        stats: &mut Stats,
    ) -> Result<(), Error> {
        if self.settled == Some((trap, self.watch)) && !self.is_stepping() {
            return Ok(());
        }
        let displacing = self.assign(trap);
        if displacing && !self.displacing {
            stats.guest_breakpoints_displaced += 1;
            self.warnings.once(
                "a hardware breakpoint of the guest's is out of effect at times, as its PMU needs \
                 the debug register: use fewer while profiling",
            );
        }
        self.displacing = displacing;

        let mut setup = setup_of(self.embedder.control, &self.slots);
        if self.watch.block_interrupts {
            setup.control |= KVM_GUESTDBG_BLOCKIRQ;
        }
        // KVM forgets an embedder's single step whenever the registers are written.
        if self.applied != Some(setup) || self.is_stepping() {
            port.apply(Change::GuestDebug(&setup))
                .action("set breakpoints")?;
            self.applied = Some(setup);
        }
        self.settled = Some((trap, self.watch));
        Ok(())
    }
}

fn setup_of(control: u32, slots: &Slots) -> kvm_guest_debug {
    let mut setup = kvm_guest_debug {
        control,
        ..kvm_guest_debug::default()
    };
    for (number, slot) in slots.iter().enumerate() {
        if let Some((breakpoint, _)) = slot {
            setup.control |= KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_USE_HW_BP;
            setup.arch.debugreg[number] = breakpoint.address;
            setup.arch.debugreg[7] |=
                DR7_FIXED | 2 << (2 * number) | breakpoint.condition << (16 + 4 * number);
        }
    }
    setup
}

/// A setup with one breakpoint, on the instruction at `address`.
pub(super) fn stopping_at(address: u64) -> kvm_guest_debug {
    setup_of(
        0,
        &[
            Some((Breakpoint::code(address), Owner::Pmu)),
            None,
            None,
            None,
        ],
    )
}

/// The guest's `dr6` after a debug exception for the causes in `share`.
fn with_share(dr6: u64, share: u64) -> u64 {
    ((dr6 & !DR6_HITS) ^ DR6_ACTIVE_LOW | share) ^ DR6_ACTIVE_LOW
}

/// The embedder's breakpoints, which keep their numbers.
fn embedder_slots(setup: &kvm_guest_debug) -> Slots {
    let needed = KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_USE_HW_BP;
    let registers = &setup.arch.debugreg;
    let dr7 = if setup.control & needed == needed {
        registers[7]
    } else {
        0
    };
    std::array::from_fn(|number| {
        Some((
            Breakpoint::enabled(registers, dr7, number)?,
            Owner::Embedder,
        ))
    })
}

#[cfg(test)]
mod tests;
