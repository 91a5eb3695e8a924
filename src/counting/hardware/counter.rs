// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One event on the host's counters, on whichever kind of core the vCPU's thread runs.

use std::io;
use std::thread::{self, ThreadId};

use super::encode::HostEvent;
use super::machine::Machine;
use crate::device::Topdown;
use crate::sys::{Kick, PerfEvent, RingBuffer};

/// The host thread that a counter follows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Thread {
    id: ThreadId,
    kick: Option<Kick>,
}

impl Thread {
    /// The calling thread, which gets `kick` at each overflow.
    pub(super) fn current(kick: Option<Kick>) -> Self {
        let id = thread::current().id();
        Self { id, kick }
    }
}

/// What the source needs of the host's kernel.
pub(crate) trait HostCounter: Send + Sized {
    /// Opens `event`, disabled.
    fn open(machine: &Machine, event: &HostEvent, thread: Thread) -> io::Result<Self>;

    /// Enabling also asks again for a counter that was lost.
    fn set_enabled(&mut self, enabled: bool) -> io::Result<()>;

    /// Kicks after each `period` events from now.
    fn set_period(&mut self, period: u64) -> io::Result<()>;

    /// The count, as `slots`, and the metrics. `None` if the kernel has no counter for the event.
    fn read(&mut self) -> Option<Topdown>;

    /// The times that the kernel has throttled the event since the last call.
    fn take_throttles(&mut self) -> u64;
}

/// The event on one PMU.
struct Part {
    /// Missing for a group, and beyond the limit on locked memory.
    ring: Option<RingBuffer>,
    members: Vec<PerfEvent>,
    leader: PerfEvent,
}

/// A `perf_event` on each core PMU. Only one of them counts at a time.
pub(crate) struct PerfCounter {
    parts: Vec<Part>,
    thread: ThreadId,
}

impl Part {
    fn open(event: &HostEvent, pmu: u32, kick: Option<Kick>) -> io::Result<Self> {
        let thread = kick.map_or(0, |kick| kick.thread);
        let leader = PerfEvent::open(event.leader(pmu), thread, None)?;
        let member = |attr| PerfEvent::open(attr, thread, Some(&leader));
        let members: Vec<_> = event.members(pmu).map(member).collect::<Result<_, _>>()?;
        let mut ring = None;
        if let Some(kick) = kick.filter(|_| members.is_empty()) {
            leader.kick_on_overflow(kick)?;
            ring = RingBuffer::map_overwriting(&leader).ok();
        }
        Ok(Self {
            ring,
            members,
            leader,
        })
    }

    /// Adds this part's counts to `sum`.
    fn add_to(&self, sum: &mut Topdown, own_thread: bool) -> Option<()> {
        let ring = self.ring.as_ref().filter(|_| own_thread);
        // A group's counts follow their number.
        let mut words = [0; 10];
        if !self.members.is_empty() {
            self.leader
                .read(&mut words[..2 + self.members.len()])
                .ok()?;
        } else if let Some(count) = ring.and_then(RingBuffer::count) {
            words[1] = count;
        } else {
            self.leader.read(&mut words[1..2]).ok()?;
        }
        let totals = [&mut sum.slots].into_iter().chain(&mut sum.metrics);
        for (total, count) in totals.zip(&words[1..]) {
            *total = total.wrapping_add(*count);
        }
        Some(())
    }
}

impl HostCounter for PerfCounter {
    fn open(machine: &Machine, event: &HostEvent, thread: Thread) -> io::Result<Self> {
        let part = |pmu: &u32| Part::open(event, *pmu, thread.kick);
        Ok(Self {
            parts: machine.pmus.iter().map(part).collect::<Result<_, _>>()?,
            thread: thread.id,
        })
    }

    fn set_enabled(&mut self, enabled: bool) -> io::Result<()> {
        (self.parts.iter()).try_for_each(|part| part.leader.set_enabled(enabled))
    }

    fn set_period(&mut self, period: u64) -> io::Result<()> {
        (self.parts.iter()).try_for_each(|part| part.leader.set_period(period))
    }

    fn read(&mut self) -> Option<Topdown> {
        // State may be saved on another thread, whose processor holds other counters.
        let own_thread = thread::current().id() == self.thread;
        let mut sum = Topdown::default();
        (self.parts.iter()).try_for_each(|part| part.add_to(&mut sum, own_thread))?;
        Some(sum)
    }

    fn take_throttles(&mut self) -> u64 {
        let rings = self.parts.iter_mut().filter_map(|part| part.ring.as_mut());
        rings.map(RingBuffer::take_throttles).sum()
    }
}
