// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Where samples come from.

use std::time::Instant;

use crate::device::{Device, Overflow, Source};
use crate::guest::Vcpu;
use crate::sample::Sample;
use crate::stats::Stats;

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

/// A vCPU at an exit, with its PMU.
pub(crate) struct Stopped<'a> {
    pub(crate) why: Stop,
    pub(crate) now: Instant,
    pub(crate) vcpu: &'a dyn Vcpu,
    pub(crate) device: &'a mut Device,
    pub(crate) source: &'a mut dyn Source,
}

/// What a provider has for an overflow.
#[derive(Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a box would allocate for every sample"
)]
pub(crate) enum Answer {
    Sample(Sample),
    /// There is no record. A plain counter still interrupts where the vCPU stands, and a precise
    /// one loses its sample.
    Nothing,
    /// The guest has to run on, and the provider is asked again at the next stop.
    Later,
    /// This provider cannot answer, but another may, or a later moment.
    Pass,
}

/// Finds the instruction for an overflow.
pub(crate) trait Provider: Send {
    /// After [`Answer::Later`], the next call is this one again, or [`cancel`](Self::cancel).
    fn ask(&mut self, overflow: &Overflow, guest: &mut Stopped) -> Answer;

    /// Gives up the answer that was to come later.
    fn cancel(&mut self, _device: &mut Device) {}

    /// What has been tallied since the last call.
    fn take_stats(&mut self) -> Stats {
        Stats::default()
    }
}
