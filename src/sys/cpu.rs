// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The instructions that ask the host's processor about itself.

use std::arch::x86_64::{__cpuid, CpuidResult};

pub(crate) fn cpuid(function: u32) -> CpuidResult {
    // SAFETY: every x86-64 processor has CPUID, which faults for no leaf.
    #[allow(unused_unsafe, reason = "the function is safe from Rust 1.94 on")]
    unsafe {
        __cpuid(function)
    }
}

/// Whether the processor has more than one kind of core. AMD's share one PMU, and keep the bit clear.
pub(crate) fn is_hybrid() -> bool {
    cpuid(0).eax >= 7 && cpuid(7).edx & 1 << 15 != 0
}

/// Reads the host's counter. The kernel must have allowed it in an event's control page.
pub(super) fn rdpmc(counter: u32) -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: the instruction only writes the two registers named.
    unsafe {
        std::arch::asm!(
            "rdpmc",
            in("ecx") counter,
            out("eax") low,
            out("edx") high,
            options(nostack, preserves_flags),
        );
    }
    u64::from(high) << 32 | u64::from(low)
}
