// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Exits in any order, a hostile #GP handler's surroundings, and hostile saved state.

use kvm_bindings::*;
use kvm_ioctls::VcpuExit;

use super::config::{Config, Counters};
use super::error::Error;
use super::fake::{LVTPC, Vmm};
use super::port::Port;
use super::rdpmc::Rdpmc;
use crate::guest::Vcpu;
use crate::sample::Ring;
use crate::spec::models::Model;
use crate::spec::x86::{CR4_PCE, RCX, RFLAGS_RF, RSP};
use crate::testing::input::Input;
use crate::testing::machine::{SELECTORS, disturb, machine, pointer};
use crate::testing::spy::Spy;

/// What a profiler writes to sample ring 3's cycles, on either vendor.
const PROFILE: [(u32, u64); 7] = [
    (0x4c1, (1 << 48) - 2),
    (0x186, 0x51_003c),
    (0x38f, 1),
    (0x14ce, 0x7f_0005),
    (0xc001_0201, (1 << 48) - 2),
    (0xc001_0200, 0x51_0076),
    (0xc000_0301, 1),
];

/// Serves any exits of any guest, beside a debugger. Returns the exits that the PMU took.
pub fn exits(data: &[u8]) -> u64 {
    let mut input = Input(data);
    let mut vmm = Vmm::new(&Config {
        model: Some(input.choose(Model::ALL)),
        counters: (cfg!(feature = "tracer") && input.bool()).then_some(Counters::Exact),
        hold_rdpmc_trap: input.bool(),
        // They have a target of their own, and here the guest is to stay where it is.
        bursts: false,
        ..Config::default()
    });
    let mut debuggers = None;
    while !input.is_empty() {
        match input.below(12) {
            0 | 1 => disturb(&mut vmm.guest, &mut input),
            2 => {
                let registers = &mut vmm.port.debug_registers;
                registers.db[input.below(4) as usize] = pointer(&mut input);
                registers.dr7 = input.number();
            }
            3 => {
                let flags = [0, 0, KVM_RUN_X86_GUEST_MODE, KVM_RUN_X86_SMM];
                vmm.port.run().flags = input.choose(&flags) as u16;
                vmm.port
                    .msrs
                    .insert(LVTPC, input.choose(&[0x400, 0xee, 0x700]));
            }
            4 => {
                let address = input.maybe(pointer);
                let mut setup = address.map(super::debug::stopping_at).unwrap_or_default();
                setup.control |= input.choose(&[0, KVM_GUESTDBG_SINGLESTEP]);
                match (vmm.pmu).set_guest_debug(&mut vmm.port, &vmm.guest.memory, &setup) {
                    Ok(()) => debuggers = address,
                    Err(error) => assert!(matches!(error, Error::DebugConflict(_))),
                }
                vmm.resume();
                _ = vmm.interrupted();
            }
            5 => {
                let state = vmm.pmu.save(&mut vmm.port, &vmm.guest.memory).unwrap();
                let run = vmm.port.run();
                assert_eq!((run.kvm_dirty_regs, run.kvm_valid_regs), (0, 0));
                vmm.pmu.restore(&state).unwrap();
                vmm.resume();
                _ = vmm.interrupted();
            }
            _ => any_exit(&mut vmm, &mut input),
        }
        assert!(debuggers.is_none() || vmm.port.breakpoint(0) == debuggers);
        // Interrupts are blocked only on the way to a breakpoint.
        let control = vmm.port.guest_debug.control;
        assert!(control & KVM_GUESTDBG_BLOCKIRQ == 0 || control & KVM_GUESTDBG_USE_HW_BP != 0);
    }
    let exits = vmm.pmu.core.stats().exits;
    exits.msr + exits.debug + exits.kick
}

/// Checks that the exit leaves the guest's registers alone, unless it was for RDPMC or INT1.
fn any_exit(vmm: &mut Vmm, input: &mut Input) {
    let rdpmcs = vmm.pmu.core.stats().exits.rdpmc;
    let (index, value) = input.choose(&PROFILE);
    match input.below(8) {
        0 | 1 => _ = vmm.msr(index, Some(value)),
        2 => _ = vmm.msr(index, input.maybe(Input::number)),
        3 => vmm.kick(),
        4 => _ = vmm.exit(Ok(VcpuExit::Hlt)),
        5 => _ = vmm.debug_exit(input.number() & 0xe00f),
        _ => {
            let (slot, cpu) = (input.below(4), &mut vmm.guest.cpu);
            cpu.rip = vmm.port.breakpoint(slot as usize).unwrap_or(pointer(input));
            cpu.ring = [Ring::User, Ring::Kernel][(cpu.rip >> 63) as usize];
            _ = vmm.debug_exit(1 << slot);
        }
    }
    let mut after = vmm.port.real.regs;
    vmm.port.load(&vmm.guest.cpu);
    let before = vmm.port.real.regs;
    after.rflags ^= (after.rflags ^ before.rflags) & RFLAGS_RF;
    if after.rip == before.rip.wrapping_add(1) && vmm.port.real.events.exception.pending != 0 {
        after.rip = before.rip;
    }
    assert!(
        after == before || vmm.pmu.core.stats().exits.rdpmc > rdpmcs,
        "{before:x?} became {after:x?}"
    );
}

/// Looks for an RDPMC behind a #GP, with any frame, tables and code. Returns how many it found.
pub fn rdpmc(data: &[u8]) -> u64 {
    let (mut input, mut vcpu) = (Input(data), machine());
    let mut found = 0;
    while !input.is_empty() {
        let (rip, top) = (pointer(&mut input), vcpu.cpu.registers.general[RSP]);
        let frame = [0, rip, input.choose(&SELECTORS), 2, top, input.below(256)];
        vcpu.cpu.paging.cr4 ^= input.choose(&[0, CR4_PCE]);
        // These may fault.
        _ = vcpu.linear().write(rip, &[0x0f, 0x33]);
        _ = vcpu
            .linear()
            .write(top, frame.map(u64::to_le_bytes).as_flattened());
        while input.bool() {
            disturb(&mut vcpu, &mut input);
        }
        let (spy, cpu) = (Spy::new(&vcpu, Vec::new()), &vcpu.cpu);
        let Some(rdpmc) = Rdpmc::find(cpu, &spy.linear()) else {
            continue;
        };
        found += 1;
        let top = cpu.registers.general[RSP];
        let [rip, cs] = vcpu.linear().read_words(top.wrapping_add(8)).unwrap();
        let ring = Ring::of_selector(cs as u16);
        assert!(ring == Ring::Kernel || cpu.paging.cr4 & CR4_PCE != 0);
        assert_eq!(rdpmc.ecx, cpu.registers.general[RCX] as u32);

        // The guest resumes in the same segment, after an RDPMC that it may execute.
        assert_eq!(rdpmc.frame.cs, cs as u16);
        let len = rdpmc.frame.rip.wrapping_sub(rip);
        assert!((2..=15).contains(&len));
        let mut code = vec![0; len as usize];
        let resumed = cpu.after_return(&vcpu.linear(), &rdpmc.frame).unwrap();
        vcpu.linear()
            .fetch(resumed.pc().wrapping_sub(len), &mut code, ring);
        assert!(code.ends_with(&[0x0f, 0x33]), "{code:x?}");
    }
    found
}

/// Restores what `decode` makes of damaged or arbitrary bytes, then lets a hostile guest use it.
/// Returns how many states were accepted.
#[cfg(feature = "serde")]
pub fn restore<E: std::fmt::Debug>(
    data: &[u8],
    encode: impl Fn(&super::VcpuState) -> Result<Vec<u8>, E>,
    decode: impl Fn(&[u8]) -> Result<super::VcpuState, E>,
) -> u64 {
    crate::device::fuzz::restore(Input(data), |device, input| {
        let saved = super::VcpuState { device };
        let mut bytes = encode(&saved).unwrap();
        assert_eq!(decode(&bytes).unwrap(), saved);
        if input.one_in(16) {
            let len = input.below(4096) as usize;
            bytes = input.take(len).to_vec();
        }
        input.damage(&mut bytes);
        decode(&bytes).ok().map(|state| state.device)
    })
}
