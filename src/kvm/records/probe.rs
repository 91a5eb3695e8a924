// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Samples a known guest with each of the host's samplers, to see which fields come out right.

use kvm_bindings::kvm_regs;
use kvm_ioctls::Kvm;

use crate::counting::hardware::HostPmu;
use crate::kvm::error::Error;
use crate::kvm::trial::{CODE, DATA, Trial};
use crate::sample::{Branch, Level, MemoryOp, Ring, Sample};
use crate::sampling::records::{
    EventSpec, Fields, HostSampler, HostSamplers, ProvenSamplers, SamplingEvent,
};
use crate::spec::event::{Event, EventKind, Selector};
use crate::stats::Stats;

#[rustfmt::skip]
const PROGRAM: [u8; 16] = [
    0x48, 0x8b, 0x03,       // 1: mov (%rbx), %rax
    0x48, 0x89, 0x43, 0x40, //    mov %rax, 64(%rbx)
    0xeb, 0x01, 0x90,       //    jmp 2f; nop
    0xff, 0xc9, 0x75, 0xf2, // 2: dec %ecx; jnz 1b
    0xe6, 0x80,             //    out %al, $0x80
];
const LOAD: u64 = CODE;
const STORE: u64 = CODE + 3;
const JUMP: (u64, u64) = (CODE + 7, CODE + 10);
const LOOP: (u64, u64) = (CODE + 12, CODE);
/// R8 holds this plus 8, and so on up to R15.
const PLANTED: u64 = 0x5eed_0000_0000_0000;
/// About a millisecond, and a hundred samples.
const ROUNDS: u64 = 2_000_000;
const RING_PAGES: usize = 32;
/// The fewest observations that prove anything.
const ENOUGH: usize = 4;
/// More cycles than a hit in the L1 cache, or a round of the loop, can take.
const SLOW: u32 = 2000;

/// What the host's samplers make of a guest.
#[derive(Clone, Debug, Default)]
pub(in crate::kvm) struct Findings {
    pub(super) usable: ProvenSamplers,
    /// One line for each sampler.
    pub(super) notes: Vec<String>,
}

impl Findings {
    pub(in crate::kvm) fn probe(kvm: &Kvm, pmu: Option<&HostPmu>) -> Result<Self, Error> {
        let Some(pmu) = pmu else {
            return Ok(Self {
                notes: vec!["without the host's PMU, every sample is the tracer's".into()],
                ..Self::default()
            });
        };
        let samplers = HostSamplers::find(pmu.machine.identity);
        let (mut proven, mut notes) = (Vec::new(), Vec::new());
        for sampler in HostSampler::ALL {
            notes.push(match examine(kvm, &samplers, sampler)? {
                Ok(fields) => {
                    proven.push((sampler, fields));
                    format!("the host's {sampler} gives ring 3's {}", fields.names())
                }
                Err(reason) => format!("the host's {sampler} is not used: {reason}"),
            });
        }
        let usable = ProvenSamplers { samplers, proven };
        Ok(Self { usable, notes })
    }
}

fn examine(
    kvm: &Kvm,
    samplers: &HostSamplers,
    sampler: HostSampler,
) -> Result<Result<Fields, String>, Error> {
    let loads = Event {
        kind: EventKind::Loads,
        selector: Selector::default(),
    };
    let Some(plain) = samplers.spec_for(sampler, &loads) else {
        return Ok(Err("there is none".into()));
    };
    let open = |branches| {
        let mut order: EventSpec = plain;
        (order.registers, order.branches) = (sampler == HostSampler::Pebs, branches);
        SamplingEvent::open(samplers, order, RING_PAGES)
    };
    let opened = match sampler {
        HostSampler::Pebs => open(true).or_else(|_| open(false)),
        _ => open(plain.branches),
    };
    let mut channel = match opened {
        Ok(channel) => channel,
        Err(error) => return Ok(Err(format!("opening it gives: {error}"))),
    };
    let [r8, r9, r10, r11, r12, r13, r14, r15] = planted();
    #[rustfmt::skip]
    let regs = kvm_regs {
        rbx: DATA, rcx: ROUNDS, r8, r9, r10, r11, r12, r13, r14, r15, ..kvm_regs::default()
    };
    let mut trial = Trial::new(kvm)?;
    trial.start_in_ring_3(&PROGRAM, regs)?;
    if let Err(error) = channel.start() {
        return Ok(Err(format!("starting it gives: {error}")));
    }
    trial.lap()?;
    let (mut stats, mut samples) = (Stats::default(), Vec::new());
    channel.drain(&mut stats, |sample| samples.push(sample));
    Ok(judge(sampler, samples, stats.records_withheld).map_err(String::from))
}

fn planted() -> [u64; 8] {
    std::array::from_fn(|place| PLANTED + 8 + place as u64)
}

/// Whether nine in ten hold. A VM exit leaves a few odd records, on any processor.
fn mostly(observations: impl Iterator<Item = bool>) -> bool {
    let (right, all) = observations.fold((0, 0), |(r, a), ok| (r + usize::from(ok), a + 1));
    right >= ENOUGH && right * 10 >= all * 9
}

fn is_the_loop(stack: &[Branch]) -> bool {
    let step = |pair: &[Branch]| {
        let pair = [0, 1].map(|age| (pair[age].from, pair[age].to));
        pair == [JUMP, LOOP] || pair == [LOOP, JUMP]
    };
    stack.len() >= ENOUGH && stack.windows(2).all(step)
}

/// The fields that `samples` of [`PROGRAM`] have right. `unmarked` more were not a guest's.
fn judge(
    sampler: HostSampler,
    mut samples: Vec<Sample>,
    unmarked: u64,
) -> Result<Fields, &'static str> {
    let none = samples.is_empty() && unmarked == 0;
    samples.retain(|sample| sample.ring == Ring::User);
    if none {
        return Err("it records nothing while a guest runs");
    } else if samples.len() < ENOUGH {
        return Err("it records only the host");
    }
    let accesses = || samples.iter().filter_map(|s| Some((s.ip, s.memory?)));
    let expected = |op| match op {
        MemoryOp::Load => (LOAD, DATA),
        MemoryOp::Store => (STORE, DATA + 64),
    };
    let program = CODE..=CODE + PROGRAM.len() as u64;
    let precise = mostly(accesses().map(|(ip, access)| ip == expected(access.op).0));
    if samples.iter().any(|s| !program.contains(&s.ip)) || sampler != HostSampler::Lbr && !precise {
        return Err("it gets a guest's instruction addresses wrong");
    }

    let stacks = || (samples.iter()).filter_map(|s| Some(s.branches.as_ref()?.youngest_first()));
    let branches = mostly(stacks().map(is_the_loop));
    if sampler == HostSampler::Lbr && !branches {
        return Err("it gets a guest's branches wrong");
    }
    let address = mostly(accesses().map(|(_, a)| a.address == Some(expected(a.op).1)));
    let hits = accesses().filter(|(_, access)| access.op == MemoryOp::Load);
    let hits = hits.map(|(_, access)| {
        let latency = access.cache_latency.max(access.instruction_latency);
        access.level == Some(Level::L1) && latency.is_some_and(|latency| latency < SLOW)
    });
    let timed = stacks().map(|stack| {
        let cycles = stack.iter().filter_map(|branch| branch.cycles);
        (1..SLOW).contains(&cycles.map(u32::from).sum())
    });
    let registers = samples.iter().filter_map(|sample| sample.registers);
    let predicted = stacks().flatten().map(|b| b.mispredicted == Some(false));
    Ok(Fields {
        address,
        levels: address && mostly(hits),
        registers: mostly(registers.map(|r| r.general[3] == DATA && r.general[8..] == planted())),
        branches,
        mispredictions: branches && mostly(predicted),
        cycles: branches && mostly(timed),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample::{MemoryAccess, Registers};

    /// What a flawless sampler records of the program's load.
    fn right() -> Sample {
        let branch = |(from, to)| Branch {
            from,
            to,
            mispredicted: Some(false),
            cycles: Some(2),
            ..Branch::default()
        };
        let mut registers = Registers::default();
        registers.general[3] = DATA;
        registers.general[8..].copy_from_slice(&planted());
        Sample {
            ring: Ring::User,
            ip: LOAD,
            registers: Some(registers),
            memory: Some(MemoryAccess {
                address: Some(DATA),
                level: Some(Level::L1),
                cache_latency: Some(5),
                ..MemoryAccess::default()
            }),
            branches: Some([LOOP, JUMP, LOOP, JUMP].into_iter().map(branch).collect()),
            ..Sample::default()
        }
    }

    fn verdict(sampler: HostSampler, spoil: impl Fn(&mut Sample)) -> Result<String, &'static str> {
        let mut samples = vec![right(); 10];
        samples.iter_mut().for_each(spoil);
        judge(sampler, samples, 0).map(|fields| fields.names())
    }

    #[test]
    fn only_fields_that_come_out_right_are_used() {
        let all = verdict(HostSampler::Pebs, |_| ()).unwrap();
        let check = |name, spoil: fn(&mut Sample)| {
            let left = verdict(HostSampler::Pebs, spoil).unwrap();
            assert!(all.contains(name) && !left.contains(name), "{name}: {left}");
        };
        check("data addresses", |s| {
            s.memory.as_mut().unwrap().address = Some(8)
        });
        check("levels", |s| {
            s.memory.as_mut().unwrap().level = Some(Level::Dram)
        });
        check("registers", |s| {
            s.registers.as_mut().unwrap().general[15] = 0
        });
        check("branches", |s| {
            s.branches = Some([Branch::default(); 4].into_iter().collect())
        });
    }

    #[test]
    fn a_sampler_that_misses_the_guest_is_refused() {
        let refusal = |sampler, spoil: fn(&mut Sample)| verdict(sampler, spoil).unwrap_err();
        assert!(
            judge(HostSampler::Ibs, Vec::new(), 0)
                .unwrap_err()
                .contains("nothing")
        );
        assert!(refusal(HostSampler::Ibs, |s| s.ring = Ring::Kernel).contains("only the host"));
        assert!(refusal(HostSampler::Ibs, |s| s.ip = STORE).contains("addresses wrong"));
        assert!(refusal(HostSampler::Lbr, |s| s.branches = None).contains("branches wrong"));
    }
}
