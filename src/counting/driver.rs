// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the KVM adapter needs of a source besides counts.

use std::io;
use std::time::Instant;

use crate::device::{Device, Program, Source};
use crate::guest::{Context, Detour, Vcpu};
use crate::sample::{CounterId, Ring};
use crate::sampling::Stop;
use crate::stats::Stats;
use crate::trace::Watch;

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

    /// The device has completed an RDPMC, which the processor has therefore not retired.
    fn emulated_rdpmc(&mut self, _ring: Ring) {}

    /// The driver is about to be replaced, without a last look at the vCPU.
    fn suspend(&mut self, _device: &mut Device) {}

    /// New breakpoints, chosen for the vCPU's present state.
    fn take_watch(&mut self) -> Option<Watch> {
        None
    }

    /// Other code for the vCPU to run, from its present state on.
    fn take_detour(&mut self) -> Option<Detour> {
        None
    }

    /// Asks whether that detour goes on after its breakpoint, and with which instruction pointer and
    /// stack pointer.
    fn extend_detour(&mut self, _vcpu: &dyn Vcpu) -> Option<(u64, u64)> {
        None
    }

    /// Ends it. Returns the state in which the vCPU goes on, unless that has been replaced.
    fn end_detour(&mut self, _vcpu: &dyn Vcpu) -> Option<Context> {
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
