// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Serves the overflows of a source that kicks the vCPU: the clock, or the host's counters.

use std::io;
use std::time::{Duration, Instant};

use super::driver::Driver;
use crate::device::{Device, Source};
use crate::guest::{Cpu, Vcpu};
use crate::sample::{CounterId, CounterSet, Ring};
use crate::sampling::{Provider, Sampler, Stop, Stopped, Traced};
use crate::spec::x86::RCX;
use crate::stats::Stats;
use crate::trace::Watch;

/// An instruction that the device has completed for the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Emulated {
    /// RDMSR or WRMSR.
    Msr,
    Rdpmc(Ring),
}

/// A source that kicks the vCPU when a counter overflows.
pub(crate) trait KickSource: Source + Send {
    /// The vCPU is about to run. While it is `traced`, its time is the tracer's.
    fn entering(&mut self, now: Instant, traced: bool) -> io::Result<()>;

    fn exited(&mut self, now: Instant);

    /// A kick, perhaps for something else, found the vCPU in `ring`. Returns whether this is a
    /// moment that the source chose, and so a fair one to sample.
    fn kicked(&mut self, ring: Ring) -> bool;

    /// The same for a kick that found the vCPU where its last access to the PMU had left it.
    fn kicked_in_trap(&mut self) -> bool {
        self.kicked(Ring::Kernel)
    }

    /// The counters that may be sampled at such a moment, as their event has just happened. Time
    /// passes at every instruction.
    fn at_their_events(&mut self) -> CounterSet {
        CounterId::all().collect()
    }

    /// The guest has executed `instruction`, but not on the processor.
    fn emulated(&mut self, _instruction: Emulated) {}

    /// Asks for no kick during the next `wait`. An overflow that is still unserved after that has
    /// to kick again.
    fn defer(&mut self, wait: Duration);

    /// What has been tallied since the last call.
    fn take_stats(&mut self) -> Stats {
        Stats::default()
    }
}

/// Turns the kicks of a [`KickSource`] into samples.
pub(crate) struct KickDriver<S> {
    source: S,
    sampler: Sampler,
    tracer: Traced,
    /// Where the vCPU last accessed the PMU, and ECX, which names the register.
    trap: (u64, u64),
}

impl<S: KickSource> KickDriver<S> {
    pub(crate) fn new(source: S, sampler: Sampler, look_ahead: bool) -> Self {
        let tracer = Traced::new(look_ahead);
        Self {
            source,
            sampler,
            tracer,
            trap: (0, 0),
        }
    }

    /// Whether a stop is a kick at which a sample may start.
    fn is_fair(&mut self, why: Stop, cpu: &Cpu) -> bool {
        /// With the prefix that Linux 7 pads it with.
        const WRMSR_LEN: u64 = 3;
        let (pc, ecx) = (cpu.pc(), cpu.registers.general[RCX]);
        if why == Stop::Msr {
            self.trap = (pc, ecx);
        }
        if why != Stop::Kick || self.tracer.is_tracing() {
            false
        } else if ecx == self.trap.1 && pc.wrapping_sub(self.trap.0) <= WRMSR_LEN {
            self.source.kicked_in_trap()
        } else {
            self.source.kicked(cpu.ring)
        }
    }
}

impl<S: KickSource> Driver for KickDriver<S> {
    fn source(&mut self) -> &mut dyn Source {
        &mut self.source
    }

    fn entering(&mut self, now: Instant) -> io::Result<()> {
        self.source.entering(now, self.tracer.is_running())
    }

    fn exited(&mut self, now: Instant) {
        self.source.exited(now);
    }

    fn stopped(&mut self, why: Stop, now: Instant, vcpu: &dyn Vcpu, device: &mut Device) {
        if why == Stop::Msr {
            self.source.emulated(Emulated::Msr);
        }
        let fair = match self.is_fair(why, vcpu.cpu()) {
            true => self.source.at_their_events(),
            false => CounterSet::default(),
        };
        let source = &mut self.source;
        let guest = &mut Stopped {
            why,
            now,
            vcpu,
            device,
            source,
        };
        if let Some(wait) = self.sampler.stopped(fair, guest, &mut self.tracer) {
            self.source.defer(wait);
        }
    }

    fn emulated_rdpmc(&mut self, ring: Ring) {
        self.source.emulated(Emulated::Rdpmc(ring));
    }

    fn suspend(&mut self, device: &mut Device) {
        self.sampler.cancel(device, &mut self.tracer);
    }

    fn take_watch(&mut self) -> Option<Watch> {
        self.tracer.take_watch()
    }

    fn take_stats(&mut self) -> Stats {
        let mut stats = self.source.take_stats();
        stats += self.tracer.take_stats();
        stats += self.sampler.take_stats();
        stats
    }
}
