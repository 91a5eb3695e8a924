// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a guest or a source does to the device.

use crate::device::Device;
use crate::device::counters::MODULUS;
use crate::device::lbr::KINDS;
use crate::device::registers::{Control, Register};
use crate::sample::{
    Branch, CounterId, CounterSet, Level, MemoryAccess, MemoryOp, Registers, Ring, Sample, Snoop,
    Tlb,
};
use crate::spec::ibs::X2APIC_EXTENDED_LVT0;
use crate::testing::input::Input;

pub(super) const DS: u64 = 0xffff_fe00_0000_1000;
pub(super) const BUFFER: u64 = 0xffff_fe00_0001_0000;
pub(super) const BUFFER_LEN: u64 = 0x2000;

#[derive(Debug)]
pub(super) enum Action {
    Write(u32, u64),
    Read(u32),
    Rdpmc(u32),
    /// Lets this many events pass.
    Run(u64),
    /// Runs, then serves these counters, or else those that are due.
    Serve(u64, Option<CounterSet>, Option<Box<Sample>>),
    Branch(Branch),
    BreakBranches,
    Store(u64, u64),
    /// A store to any memory, page tables included.
    StorePhysical(u64, u64),
    Reset,
}

/// The device's registers: first all but the many branch records, then those.
pub(super) type Map = [Vec<(u32, Register)>; 2];

pub(super) fn registers(device: &Device) -> Map {
    let filtered = device.profile.msr_ranges().into_iter().flatten();
    let indices = filtered.chain([X2APIC_EXTENDED_LVT0]);
    let (records, others) = indices
        .filter_map(|index| Some((index, device.register(index)?)))
        .partition(|(_, register)| {
            matches!(register, Register::Branch(..) | Register::RingEntry(..))
        });
    [others, records]
}

impl Action {
    pub(super) fn new(input: &mut Input, [others, records]: &Map) -> Self {
        let of_records = input.one_in(8) && !records.is_empty();
        let (index, register) = input.choose(if of_records { records } else { others });
        match input.below(20) {
            0..=7 => Self::Write(index, setting(input, register)),
            8 => Self::Write(index ^ input.number() as u32, value(input)),
            9 | 10 => Self::Read(index),
            11 => Self::Rdpmc((input.below(9) | input.below(8) << 29) as u32),
            12 => Self::Run(value(input) % (2 * MODULUS)),
            13..=15 => {
                let some = |input: &mut Input| CounterId::all().filter(|_| input.bool()).collect();
                let counters = input.one_in(4).then(|| some(input));
                let sample = (!input.one_in(4)).then(|| Box::new(sample(input)));
                Self::Serve(input.below(256), counters, sample)
            }
            16 | 17 => Self::Branch(branch(input)),
            18 => Self::Store(DS + 8 * (4 + input.below(40)), value(input)),
            _ => match input.below(64) {
                0..=15 => Self::Store(DS + 0x28, BUFFER),
                16..=23 => Self::BreakBranches,
                24..=39 => Self::Read(index ^ input.number() as u32),
                40..=47 => Self::Rdpmc(input.number() as u32),
                48..=62 => {
                    let slot = 512 * input.below(8) + input.choose(&[0, 1, 16, 17, 508]);
                    Self::StorePhysical(8 * slot, (input.below(8) << 12 | 3) ^ input.number())
                }
                _ => Self::Reset,
            },
        }
    }
}

/// Any value, but most likely an edge case, a short period or an address.
pub(super) fn value(input: &mut Input) -> u64 {
    match input.below(6) {
        0..=2 => input.number(),
        3 => MODULUS - 1 - input.below(200),
        4 => DS,
        _ => BUFFER + input.below(BUFFER_LEN + 64),
    }
}

/// Any value, but most likely one that makes `register` do something.
fn setting(input: &mut Input, register: Register) -> u64 {
    const EVENTS: [u64; 7] = [0x3c, 0xc0, 0x76, 0x01cd, 0x02cd, 0x05d0, 0x0100];
    match register {
        _ if input.one_in(4) => value(input),
        Register::Counter(..) => MODULUS - 1 - input.below(200),
        Register::Control(Control::DsArea, _) => DS,
        Register::Control(Control::Select(_), writable) => {
            // The interrupt, adaptive records and counts in branch records.
            let options = input.below(2) << 20 | input.below(4) << 34;
            0x43_0000 | input.choose(&EVENTS) | options & writable
        }
        Register::Control(_, writable) | Register::StatusClear(writable) => {
            !input.number() & writable
        }
        _ => value(input),
    }
}

fn branch(input: &mut Input) -> Branch {
    let from = input.number();
    Branch {
        from,
        to: from.wrapping_add(input.number()),
        ring: input.choose(&[Ring::User, Ring::Kernel]),
        kind: input.maybe(|input| input.choose(&KINDS).0),
        mispredicted: input.maybe(Input::bool),
        in_transaction: input.bool(),
        aborted: input.bool(),
        cycles: input.maybe(|input| input.number() as u16),
        counts: input.maybe(|input| (input.number() as u32).to_le_bytes()),
    }
}

fn access(input: &mut Input) -> MemoryAccess {
    use Level::*;
    let levels = [
        L1,
        BeyondL1,
        FillBuffer,
        L2,
        L3,
        PeerCache,
        Dram,
        PersistentMemory,
        Cxl,
        Io,
        Uncached,
    ];
    let snoops = [
        Snoop::NotNeeded,
        Snoop::Miss,
        Snoop::Hit,
        Snoop::Forwarded,
        Snoop::HitModified,
    ];
    MemoryAccess {
        op: input.choose(&[MemoryOp::Load, MemoryOp::Store]),
        address: input.maybe(Input::number),
        level: input.maybe(|input| input.choose(&levels)),
        remote: input.bool(),
        hops: input.maybe(|input| input.number() as u8),
        snoop: input.maybe(|input| input.choose(&snoops)),
        tlb: input.maybe(|input| input.choose(&[Tlb::L1Hit, Tlb::L2Hit, Tlb::Hit, Tlb::Miss])),
        locked: input.maybe(Input::bool),
        data_blocked: input.bool(),
        address_blocked: input.bool(),
        cache_latency: input.maybe(|input| input.number() as u32),
        instruction_latency: input.maybe(|input| input.number() as u32),
    }
}

fn sample(input: &mut Input) -> Sample {
    Sample {
        tsc: input.maybe(Input::number),
        ring: input.choose(&[Ring::User, Ring::Kernel]),
        ip: input.number(),
        next_ip: input.maybe(Input::number),
        exact: input.bool(),
        registers: input.maybe(|_| Registers::default()),
        xmm: input.maybe(|_| [u128::MAX; 16]),
        memory: input.maybe(access),
        branch: input.maybe(branch),
        branches: input.maybe(|input| {
            let branches = [branch(input), branch(input)].into_iter().cycle();
            branches.take(input.below(40) as usize).collect()
        }),
        ..Sample::default()
    }
}
