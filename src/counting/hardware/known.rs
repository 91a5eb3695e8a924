// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest that the probe counts: four loops in ring 3, and the events that each has to cause.

use std::io;
use std::ops::RangeInclusive;

use super::counter::Thread;
use crate::sample::Registers;
use crate::spec::event::{BranchClass, EventKind};

/// Runs the loops.
pub(crate) trait KnownGuest {
    /// The thread whose counters see them.
    fn thread(&self) -> Thread {
        Thread::current(None)
    }

    /// Runs `lap` up to its OUT. Returns how often the processor entered the guest for that, if
    /// that is known.
    fn run(&mut self, lap: Lap) -> io::Result<Option<u64>>;
}

/// A loop that counts ESI down, and then ends in an OUT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loop {
    /// Loads, stores and every kind of near branch but the indirect ones.
    Plain,
    /// A load that misses every cache, and a branch that cannot be predicted.
    Mishaps,
    /// An instruction that KVM emulates.
    Cpuid,
    /// One that the VMM emulates. Whoever runs the loop has to skip it.
    Rdpmc,
}

impl Loop {
    #[rustfmt::skip]
    pub(crate) fn code(self) -> &'static [u8] {
        match self {
            Self::Plain => &[
                0x48, 0x8b, 0x03,             // 1: mov (%rbx), %rax
                0x48, 0x89, 0x43, 0x40,       //    mov %rax, 64(%rbx)
                0xe8, 0x0b, 0x00, 0x00, 0x00, //    call 4f
                0xff, 0xce, 0x78, 0x05,       //    dec %esi; js 3f
                0x79, 0x01, 0x90,             //    jns 2f; nop
                0x75, 0xeb,                   // 2: jnz 1b
                0xe6, 0x80,                   // 3: out %al, $0x80
                0x90, 0xc3,                   // 4: nop; ret
            ],
            Self::Mishaps => &[
                0x0f, 0xae, 0x3b, 0x0f, 0xae, 0xf0, // 1: clflush (%rbx); mfence
                0x48, 0x8b, 0x03, 0x0f, 0xae, 0xf0, //    mov (%rbx), %rax; mfence
                0x4d, 0x0f, 0xaf, 0xc8,             //    imul %r8, %r9
                0x49, 0xff, 0xc1, 0x78, 0x01, 0x90, //    inc %r9; js 2f; nop
                0xff, 0xce, 0x75, 0xe6,             // 2: dec %esi; jnz 1b
                0xe6, 0x81,                         //    out %al, $0x81
            ],
            Self::Cpuid => &[
                0x31, 0xc0, 0x0f, 0xa2, // 1: xor %eax, %eax; cpuid
                0xff, 0xce, 0x75, 0xf8, //    dec %esi; jnz 1b
                0xe6, 0x82,             //    out %al, $0x82
            ],
            Self::Rdpmc => &[
                0x31, 0xc9, 0x0f, 0x33, // 1: xor %ecx, %ecx; rdpmc
                0xff, 0xce, 0x75, 0xf8, //    dec %esi; jnz 1b
                0xe6, 0x83,             //    out %al, $0x83
            ],
        }
    }
}

/// One run of a loop.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lap {
    pub(crate) of: Loop,
    /// Never zero.
    pub(crate) rounds: u64,
    /// Starts the dice of [`Loop::Mishaps`]. A predictor would learn a sequence that comes again.
    pub(crate) seed: u64,
}

impl Lap {
    pub(crate) const fn new(of: Loop, rounds: u64) -> Self {
        let seed = 0;
        Self { of, rounds, seed }
    }

    /// The registers at its start. The loop's data and stack are in the page at `data`.
    pub(crate) fn registers(self, data: u64) -> Registers {
        /// Knuth's, for a linear congruential generator of 64 bits.
        const MULTIPLIER: u64 = 6_364_136_223_846_793_005;
        let mut general = [0; 16];
        // RBX, RSP, RSI, R8 and R9.
        (general[3], general[4], general[6]) = (data, data + 0x800, self.rounds);
        (general[8], general[9]) = (MULTIPLIER, self.seed);
        Registers { general, rflags: 2 }
    }

    /// The events of `kind` that retire, if the code alone decides that. An instruction that is
    /// emulated does not retire, and neither does the OUT.
    pub(crate) fn retires(self, kind: EventKind) -> Option<u64> {
        use BranchClass::*;
        use EventKind::{Branches, Instructions, Loads, Stores};
        let rounds = self.rounds;
        Some(match (self.of, kind) {
            (Loop::Mishaps, _) => return None,
            (_, Branches(Far)) => 0,
            (Loop::Plain, Instructions) => 9 * rounds,
            (Loop::Plain, Branches(All)) => 5 * rounds,
            (Loop::Plain, Branches(Conditional)) => 3 * rounds,
            (Loop::Plain, Branches(ConditionalTaken)) => 2 * rounds - 1,
            (Loop::Plain, Branches(ConditionalNotTaken)) => rounds + 1,
            (Loop::Plain, Branches(Taken)) => 4 * rounds - 1,
            (Loop::Plain, Branches(Calls | Returns)) => rounds,
            (Loop::Plain, Loads | Stores) => 2 * rounds,
            (Loop::Cpuid | Loop::Rdpmc, Instructions) => 3 * rounds,
            (Loop::Cpuid | Loop::Rdpmc, Branches(All)) => rounds,
            (Loop::Cpuid | Loop::Rdpmc, Branches(Taken)) => rounds - 1,
            _ => return None,
        })
    }

    /// The lap that shows whether `kind` is counted, and the counts that say so.
    pub(super) fn proving(kind: EventKind) -> (Self, RangeInclusive<u64>) {
        use EventKind::{BranchMisses, CacheMisses, CacheReferences};
        const ROUNDS: u64 = 1000;
        /// Each interrupt of the host's adds a few events.
        const NOISE: u64 = 200;
        let plain = Self::new(Loop::Plain, ROUNDS);
        match (kind, plain.retires(kind)) {
            (_, Some(known)) => (plain, known - known / 16..=known + known / 16 + NOISE),
            (BranchMisses | CacheReferences | CacheMisses, _) => {
                (Self::new(Loop::Mishaps, ROUNDS), ROUNDS / 8..=16 * ROUNDS)
            }
            // Reference cycles may be several times slower than the core.
            _ => (plain, ROUNDS / 8..=u64::MAX),
        }
    }
}
