// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Serves a burst of PMU traps in one exit.
//!
//! Linux stops its counters, accesses the PMU up to a hundred times, and starts them again: in each
//! interrupt, context switch and, with a frequency, timer tick. The accesses are a few dozen plain
//! instructions apart. So after the first, the [`Executor`] runs the guest to the next, which then
//! needs no exit (Agesen and others, "Software Techniques for Avoiding Hardware Virtualization
//! Exits", USENIX ATC 2012).
//!
//! A burst ends when a counter starts, so no counter misses what the executor runs. The executor is far
//! slower than the processor, so a host with quick exits gets only the bursts whose traps lie close.

use std::time::{Duration, Instant};

use vm_memory::GuestMemory;

use super::pmi::X2APIC_LVTPC;
use crate::device::{Device, Source};
use crate::guest::{Cpu, PmuAccess, Vcpu};
use crate::trace::{Executor, Served, Server};

/// The room for traps after which a burst has failed.
const SITES: usize = 256;
/// Starting a burst costs about as much as one exit, so it has to save this many.
const LEAST_TRAPS: u32 = 2;
/// A shorter burst says little about the time of an instruction.
const STEPS_TO_TIME: u32 = 256;
/// A trap after which this many tries in a row have failed gets one try in 2, 4, and so on to 1024.
const FAILURES_FORGIVEN: u8 = 3;
const MOST_FAILURES: u8 = FAILURES_FORGIVEN + 10;

/// How the tries to go on from one trap have fared.
#[derive(Clone, Copy, Default)]
struct Site {
    key: u64,
    failures: u8,
    /// The tries to leave out before the next one.
    skip: u16,
}

/// By a hash of their keys. A trap that is not here has not failed lately.
struct Sites([Site; SITES]);

impl Sites {
    /// The key for a trap that is the `first` of its burst, or a later one. All of a kernel's
    /// accesses may share one `pc`, so the register and the device's state tell them apart.
    fn key(pc: u64, trap: PmuAccess, device: &Device, first: bool) -> u64 {
        let (register, kind) = match trap {
            PmuAccess::Rdmsr(index) => (index, 0),
            PmuAccess::Rdpmc(index) => (index, 1),
            PmuAccess::Wrmsr(index, value) => (index, 2 + u64::from(value == 0)),
        };
        let situation = 2 * u64::from(device.in_use()) + u64::from(first);
        pc << 36 | u64::from(register) << 4 | kind << 2 | situation
    }

    fn place(&mut self, key: u64) -> &mut Site {
        &mut self.0[(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize % SITES]
    }

    fn is_worth_a_try(&mut self, key: u64) -> bool {
        let site = self.place(key);
        let left = site.skip.saturating_sub(1);
        site.key != key || std::mem::replace(&mut site.skip, left) == 0
    }

    fn learn(&mut self, key: u64, paid: bool) {
        let site = self.place(key);
        if site.key == key || !paid {
            let earlier = if site.key == key { site.failures } else { 0 };
            let failures = u8::from(!paid) * (earlier + 1).min(MOST_FAILURES);
            let skip = (1 << failures.saturating_sub(FAILURES_FORGIVEN)) - 1;
            *site = Site {
                key,
                failures,
                skip,
            };
        }
    }
}

/// What the executor costs on this host, and what it saves.
struct Costs {
    /// A trap takes about twice as long as a bare exit, with its registers, service and cold caches.
    trap: Duration,
    /// The least time that an instruction has taken. Any more is a cold start's, or a busy host's.
    step: Option<Duration>,
}

impl Costs {
    /// Takes note of a burst, and returns whether it was quicker than its `traps` would have been.
    fn has_paid(&mut self, elapsed: Duration, steps: u32, traps: u32) -> bool {
        if steps >= STEPS_TO_TIME {
            self.step = self.step.into_iter().chain([elapsed / steps]).min();
        }
        traps >= LEAST_TRAPS
            && self
                .step
                .is_none_or(|step| step * steps <= self.trap * traps)
    }
}

/// What a burst has done.
pub(super) struct Outcome {
    /// The state in which the vCPU has to go on.
    pub(super) cpu: Cpu,
    /// The accesses to the PMU that it has served.
    pub(super) traps: u64,
    /// What the guest has written to its x2APIC's entry for the PMI, which KVM has yet to get.
    pub(super) lvtpc: Option<u64>,
}

/// One vCPU's bursts.
pub(super) struct Bursts {
    /// Made at the first burst, as most guests never use their PMU.
    executor: Option<Box<Executor>>,
    sites: Box<Sites>,
    /// The site of the trap from which the next burst starts.
    first: u64,
    costs: Costs,
    tsc_khz: u32,
}

impl Bursts {
    /// `exit` is the time of an exit that does nothing.
    pub(super) fn new(tsc_khz: u32, exit: Duration) -> Self {
        Self {
            executor: None,
            sites: Box::new(Sites([Site::default(); SITES])),
            first: 0,
            costs: Costs {
                trap: 2 * exit,
                step: None,
            },
            tsc_khz,
        }
    }

    /// Whether to start a burst after `trap`, at which `cpu` has stopped.
    pub(super) fn starts_after(&mut self, trap: PmuAccess, cpu: &Cpu, device: &Device) -> bool {
        self.first = Sites::key(cpu.rip, trap, device, true);
        Executor::suits(cpu) && may_go_on(device) && self.sites.is_worth_a_try(self.first)
    }

    /// Carries `vcpu` on from the state `cpu`.
    pub(super) fn run(
        &mut self,
        vcpu: &dyn Vcpu,
        mut cpu: Cpu,
        has_x2apic: bool,
        memory: &impl GuestMemory,
        device: &mut Device,
        source: &mut dyn Source,
    ) -> Outcome {
        let executor = (self.executor).get_or_insert_with(|| Box::new(Executor::new()));
        let mut burst = Burst {
            vcpu,
            device,
            source,
            sites: &mut self.sites,
            last: None,
            traps: 0,
            has_x2apic,
            lvtpc: None,
            tsc: None,
            tsc_khz: self.tsc_khz,
        };
        let started = Instant::now();
        let steps = executor.run(&mut cpu, memory, &mut burst);
        let Burst {
            last, traps, lvtpc, ..
        } = burst;
        if let Some(last) = last {
            self.sites.learn(last, false);
        }
        let paid = (self.costs).has_paid(started.elapsed(), steps as u32, traps as u32);
        self.sites.learn(self.first, paid);
        Outcome { cpu, traps, lvtpc }
    }
}

fn may_go_on(device: &Device) -> bool {
    device.running().is_empty() && !device.has_pmi()
}

/// A burst under way.
struct Burst<'a> {
    vcpu: &'a dyn Vcpu,
    device: &'a mut Device,
    source: &'a mut dyn Source,
    sites: &'a mut Sites,
    /// The site of the last trap, if the burst has gone on from it.
    last: Option<u64>,
    traps: u64,
    has_x2apic: bool,
    lvtpc: Option<u64>,
    /// A reading of the guest's time-stamp counter, and a moment just after it.
    tsc: Option<(u64, Instant)>,
    tsc_khz: u32,
}

impl Server for Burst<'_> {
    fn serve(&mut self, pc: u64, trap: PmuAccess) -> Served {
        // Linux unmasks the PMI just before it starts the counters. Only the device raises that.
        if let PmuAccess::Wrmsr(X2APIC_LVTPC, value @ ..=0xffff_ffff) = trap
            && self.has_x2apic
        {
            self.lvtpc = Some(value);
            return Served::GoOn(value);
        }
        let (device, source) = (&mut *self.device, &mut *self.source);
        // The vCPU repeats an access that faults, and gets its exception then.
        let Some(Ok(value)) = device
            .serves_alone(trap)
            .then(|| device.access(trap, source))
        else {
            return Served::Refused;
        };
        self.traps += 1;
        if let Some(last) = self.last.take() {
            self.sites.learn(last, true);
        }
        let site = Sites::key(pc, trap, device, false);
        if !may_go_on(device) || !self.sites.is_worth_a_try(site) {
            return Served::Last(value);
        }
        self.last = Some(site);
        Served::GoOn(value)
    }

    /// Asks KVM only once. Later readings err on the early side, so that time never runs back.
    fn tsc(&mut self) -> Option<u64> {
        let (reading, time) = match self.tsc {
            Some(known) => known,
            None => *self.tsc.insert((self.vcpu.tsc()?, Instant::now())),
        };
        let ticks = time.elapsed().as_nanos() * u128::from(self.tsc_khz) / 1_010_000;
        Some(reading.wrapping_add(ticks as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quick_exits_leave_only_dense_bursts() {
        let micros = Duration::from_micros;
        // Linux's timer tick, and its reading of a branch stack.
        for (exit, tick_pays) in [(1, false), (10, true)] {
            let costs = &mut Bursts::new(0, micros(exit)).costs;
            assert_eq!(costs.has_paid(micros(33), 1100, 7), tick_pays);
            assert_eq!(costs.has_paid(micros(5000), 1100, 7), tick_pays);
            assert!(costs.has_paid(micros(90), 3000, 96));
        }
    }
}
