// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Catches RDPMC, which KVM never hands to userspace.
//!
//! With KVM's own PMU off, RDPMC raises #GP. A hardware breakpoint on the guest's #GP handler stops
//! the vCPU there; we then supply the result and undo the exception.

use std::time::{Duration, Instant};

use super::port::Port;
use super::view::segment;
use crate::guest::{Cpu, Descriptor, Frame, Gate, Linear};
use crate::sample::Ring;
use crate::spec::x86::{CR4_PCE, MAX_INSTRUCTION_LEN, RCX, RFLAGS_IF, VECTOR_GP};

/// The least time between two looks that find the PMU unused.
const QUIET: Duration = Duration::from_millis(10);
/// How long ring 3 is taken to want RDPMC after CR4.PCE was last seen set.
const PCE_MEMORY: Duration = Duration::from_secs(1);

/// The flags that IRETQ restores in long mode, less the resume flag, which RDPMC would clear.
const RFLAGS_RESTORED: u64 = 0x3c_7fd7;

/// Decides when the breakpoint is set.
///
/// Any access to a PMU MSR sets it. It is released once two kicks in a row find no counter enabled,
/// no PEBS buffer, CR4.PCE clear and interrupts open. Linux keeps that buffer mapped from the first
/// event that it opens until the last is closed, and reads a counter that it has just disabled
/// with interrupts off.
pub(super) struct Trap {
    hold: bool,
    /// The guest has no debug store to show that an event is open.
    remembers_pce: bool,
    armed: bool,
    gate: Option<Gate>,
    handler: Option<u64>,
    quiet_since: Option<Instant>,
    pce_seen: Option<Instant>,
}

impl Trap {
    pub(super) fn new(hold: bool, remembers_pce: bool) -> Self {
        Self {
            hold,
            remembers_pce,
            armed: hold,
            gate: None,
            handler: None,
            quiet_since: None,
            pce_seen: None,
        }
    }

    pub(super) fn is_armed(&self) -> bool {
        self.armed
    }

    /// Where the breakpoint belongs.
    pub(super) fn address(&self) -> Option<u64> {
        self.handler.filter(|_| self.armed)
    }

    pub(super) fn arm(&mut self) {
        (self.armed, self.quiet_since) = (true, None);
    }

    /// Follows the guest's IDT. Unless `thorough`, an IDT at the same address in the same address
    /// space is taken to be in the same page.
    pub(super) fn track(&mut self, now: Instant, cpu: &Cpu, memory: &Linear, thorough: bool) {
        let stands = |gate: &Gate| self.armed && !thorough && gate.is_of(cpu);
        self.gate = (self.gate.filter(stands)).or_else(|| cpu.gate(memory, VECTOR_GP));
        self.handler = match self.gate {
            Some(gate) => gate.handler(memory),
            None => cpu.handler(memory, VECTOR_GP),
        };
        if self.remembers_pce && cpu.paging.cr4 & CR4_PCE != 0 {
            self.pce_seen = Some(now);
        }
    }

    /// Releases the breakpoint if the guest has left the PMU alone.
    pub(super) fn review(&mut self, now: Instant, cpu: &Cpu, in_use: bool) {
        let pce = cpu.paging.cr4 & CR4_PCE != 0
            || self.pce_seen.is_some_and(|seen| now - seen < PCE_MEMORY);
        if self.hold || in_use || pce {
            self.quiet_since = None;
        } else if cpu.registers.rflags & RFLAGS_IF != 0 || self.handler.is_none() {
            self.armed &= now - *self.quiet_since.get_or_insert(now) < QUIET;
        }
    }
}

/// An RDPMC that has raised #GP although the guest may execute it.
pub(super) struct Rdpmc {
    pub(super) ecx: u32,
    /// With `rip` past the instruction.
    pub(super) frame: Frame,
    code: Descriptor,
    stack: Option<Descriptor>,
}

impl Rdpmc {
    /// What raised the #GP at whose handler `cpu` stands, if it was such an RDPMC.
    pub(super) fn find(cpu: &Cpu, memory: &Linear) -> Option<Self> {
        let mut frame = Frame::of_fault(memory, cpu)?;
        let faulted = cpu.after_return(memory, &frame)?;
        let mut code = [0; MAX_INSTRUCTION_LEN];
        let fetched = memory.fetch(faulted.pc(), &mut code, faulted.ring);
        let len = rdpmc_len(&code[..fetched], faulted.bitness)?;
        let allowed = faulted.ring == Ring::Kernel || cpu.paging.cr4 & CR4_PCE != 0;
        if !allowed {
            return None;
        }
        frame.rip = faulted.rip.wrapping_add(len as u64);
        frame.rflags &= RFLAGS_RESTORED;
        Some(Self {
            ecx: cpu.registers.general[RCX] as u32,
            code: cpu.descriptor(memory, frame.cs)?,
            stack: cpu.descriptor(memory, frame.ss),
            frame,
        })
    }

    /// Resumes after the instruction, with `value` as its result.
    pub(super) fn complete(&self, port: &mut dyn Port, value: u64) {
        let (frame, regs) = (&self.frame, port.regs_mut());
        (regs.rax, regs.rdx) = (value & 0xffff_ffff, value >> 32);
        (regs.rip, regs.rsp, regs.rflags) = (frame.rip, frame.rsp, frame.rflags);
        if frame.cs != port.registers().sregs.cs.selector {
            let sregs = port.sregs_mut();
            sregs.cs = segment(frame.cs, Some(self.code));
            sregs.ss = segment(frame.ss, self.stack);
            // KVM never clears a bit here, and would take one as an interrupt to deliver again.
            sregs.interrupt_bitmap = [0; 4];
        }
    }
}

/// The length of the RDPMC that `code` starts with. It ignores every prefix but LOCK.
fn rdpmc_len(code: &[u8], bitness: u32) -> Option<usize> {
    let is_prefix = |byte: &&u8| match byte {
        0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf2 | 0xf3 => true,
        // REX.
        0x40..=0x4f => bitness == 64,
        _ => false,
    };
    let prefixes = code.iter().take_while(is_prefix).count();
    code[prefixes..]
        .starts_with(&[0x0f, 0x33])
        .then_some(prefixes + 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpu(rflags: u64, cr4: u64) -> Cpu {
        let mut cpu = Cpu::default();
        (cpu.registers.rflags, cpu.paging.cr4) = (rflags, cr4);
        cpu
    }

    /// Whether the trap is still armed after five kicks, 25 ms apart.
    fn survives(mut trap: Trap, cpu: &Cpu, in_use: bool) -> bool {
        let start = Instant::now();
        trap.arm();
        trap.handler = Some(0x1000);
        trap.review(start, cpu, in_use);
        assert!(trap.is_armed(), "one look is not enough");
        for kick in 1..5 {
            trap.review(start + kick * Duration::from_millis(25), cpu, in_use);
        }
        trap.is_armed()
    }

    #[cfg(feature = "tracer")]
    #[test]
    fn rdpmc_is_recognised_as_a_full_decoder_does() {
        use iced_x86::{Decoder, DecoderOptions, Mnemonic};
        for bitness in [16, 32, 64] {
            let pairs = (0..=u16::MAX).map(|pair| pair.to_le_bytes().to_vec());
            for mut code in pairs.chain((0..16).map(|len| vec![0x66; len])) {
                code.extend([0x0f, 0x33]);
                code.truncate(MAX_INSTRUCTION_LEN);
                let decoded = Decoder::new(bitness, &code, DecoderOptions::NONE).decode();
                let len = (decoded.mnemonic() == Mnemonic::Rdpmc).then_some(decoded.len());
                assert_eq!(rdpmc_len(&code, bitness), len, "{code:x?}");
            }
        }
    }

    #[test]
    fn the_trap_is_released_only_when_no_rdpmc_can_follow() {
        let trap = || Trap::new(false, false);
        assert!(!survives(trap(), &cpu(RFLAGS_IF, 0), false));
        assert!(survives(trap(), &cpu(RFLAGS_IF, 0), true));
        assert!(survives(trap(), &cpu(RFLAGS_IF, CR4_PCE), false));
        assert!(survives(trap(), &cpu(0, 0), false));
        assert!(survives(Trap::new(true, false), &cpu(RFLAGS_IF, 0), false));
    }
}
