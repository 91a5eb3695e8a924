// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the KVM adapter needs of a source besides counts.

use std::io;
use std::time::{Duration, Instant};

use crate::device::{Device, Program, Source};
use crate::guest::Vcpu;
use crate::sample::{CounterId, CounterSet, Sample};
use crate::stats::Stats;
use crate::trace::{Step, Watch};

/// How long a traced vCPU may miss its breakpoint. The next kick after that ends the wait.
pub(super) const TRACE_TIMEOUT: Duration = Duration::from_millis(20);

/// Why a vCPU is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// One of our signals arrived. The adapter sends one at least every 30 ms.
    Kick,
    /// One of our breakpoints fired.
    Breakpoint,
    /// A debug exception of the guest's own is about to be delivered.
    GuestTrap,
    /// The guest has just read or written a PMU MSR. Its registers must stay as they are.
    Msr,
    /// The state is about to be saved, or has just been replaced.
    Pause,
}

/// Counts for one vCPU, and decides when and where its overflows are served.
pub(crate) trait Driver: Send {
    fn source(&mut self) -> &mut dyn Source;

    /// The vCPU is about to run.
    fn entering(&mut self, _now: Instant) -> io::Result<()> {
        Ok(())
    }

    /// The vCPU has stopped running, for any reason.
    fn exited(&mut self, _now: Instant) {}

    fn stopped(&mut self, why: Stop, now: Instant, vcpu: &dyn Vcpu, device: &mut Device);

    /// The driver is about to be replaced, without a last look at the vCPU.
    fn suspend(&mut self, _device: &mut Device) {}

    /// New breakpoints, chosen for the vCPU's present state.
    fn take_watch(&mut self) -> Option<Watch> {
        None
    }

    /// What has been tallied since the last call.
    fn take_stats(&mut self) -> Stats {
        Stats::default()
    }
}

/// The driver of a vCPU that has no thread yet, and so has counted nothing.
pub(crate) struct Unbound;

impl Source for Unbound {
    fn configure(&mut self, _: CounterId, _: Option<&Program>) {}

    fn total(&mut self, _: CounterId) -> u64 {
        0
    }

    fn overflow_at(&mut self, _: CounterId, _: Option<u64>) {}
}

impl Driver for Unbound {
    fn source(&mut self) -> &mut dyn Source {
        self
    }

    fn stopped(&mut self, _: Stop, _: Instant, _: &dyn Vcpu, _: &mut Device) {}
}

/// The sample for `counters`, whose eventing instruction `vcpu` has just retired.
pub(crate) fn sample_of(
    step: &Step,
    counters: CounterSet,
    vcpu: &dyn Vcpu,
    device: &Device,
) -> Sample {
    let mut sample = Sample {
        counters,
        ring: step.ring,
        ip: step.pc,
        next_ip: Some(step.next),
        exact: true,
        registers: Some(vcpu.cpu().registers),
        branch: step.branch(),
        ..Sample::default()
    };
    let overflows = counters
        .iter()
        .filter_map(|counter| device.describe(counter));
    for overflow in overflows.filter(|overflow| overflow.request.precise) {
        let kind = overflow.program.event.kind;
        sample.exact &= step.causes(kind).is_some();
        sample.memory = step.access(kind);
        if overflow.request.xmm && sample.xmm.is_none() {
            sample.xmm = vcpu.xmm();
        }
    }
    if !sample.exact {
        sample.memory = None;
    }
    sample
}
