// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A hostile #GP handler's surroundings, and hostile saved state.

use super::rdpmc::Rdpmc;
use crate::guest::Vcpu;
use crate::sample::Ring;
use crate::spec::x86::{CR4_PCE, RCX, RSP};
use crate::testing::input::Input;
use crate::testing::machine::{SELECTORS, disturb, machine, pointer};
use crate::testing::spy::Spy;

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
