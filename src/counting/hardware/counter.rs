// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One event on the host's counters, on whichever kind of core the vCPU's thread runs.

use std::io;
use std::thread::{self, ThreadId};

use perf_event_open_sys::bindings::perf_event_attr;

use super::cores::Core;
use super::encode::{ENDLESS, HostEvent};
use super::machine::Machine;
use crate::device::Topdown;
use crate::sys::{Kick, Log, PerfEvent, RingBuffer};

/// The host thread that a counter follows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Thread {
    /// `None` in another process.
    id: Option<ThreadId>,
    /// The kernel's number for it, or zero for the one that opens the counter.
    number: libc::pid_t,
    kick: Option<Kick>,
    /// Whether only the guests that it runs are counted.
    guest_only: bool,
}

impl Thread {
    /// The calling thread, which gets `kick` at each overflow.
    pub(super) fn current(kick: Option<Kick>) -> Self {
        Self {
            id: Some(thread::current().id()),
            number: kick.map_or(0, |kick| kick.thread),
            kick,
            guest_only: true,
        }
    }

    /// A thread whose own code stands in for a guest's. Zero is the calling one.
    #[cfg(test)]
    pub(crate) fn standing_in(number: libc::pid_t, kick: Option<Kick>) -> Self {
        Self {
            id: (number == 0).then(|| thread::current().id()),
            number,
            kick,
            guest_only: false,
        }
    }
}

/// What the source needs of the host's kernel.
pub(crate) trait HostCounter: Send + Sized {
    /// Opens `event`, disabled.
    fn open(machine: &Machine, event: &HostEvent, thread: Thread) -> io::Result<Self>;

    /// Enabling also asks again for a counter that was lost.
    fn set_enabled(&mut self, enabled: bool) -> io::Result<()>;

    /// Kicks after each `period` events from the last reading, which must still hold.
    fn set_period(&mut self, period: u64) -> io::Result<()>;

    /// The count, as `slots`, and the metrics. `None` if the kernel has no counter for the event.
    fn read(&mut self) -> Option<Topdown>;

    /// Whether a period had ended by the last reading.
    fn has_overflowed(&self) -> bool;

    /// What has happened since the last call. `None` if the kernel keeps no log of the event.
    fn take_log(&mut self) -> Option<Log>;
}

/// The event on one PMU.
struct Part {
    /// Missing for a group, and beyond the limit on locked memory.
    ring: Option<RingBuffer>,
    members: Vec<PerfEvent>,
    leader: PerfEvent,
    /// Its last reading, and the one at which its period ends.
    count: u64,
    overflow: u64,
}

/// A `perf_event` on each core PMU. Only one of them counts at a time.
pub(crate) struct PerfCounter {
    parts: Vec<Part>,
    thread: Option<ThreadId>,
}

impl Part {
    fn open(event: &HostEvent, core: Core, thread: Thread) -> io::Result<Self> {
        let open = |mut attr: perf_event_attr, leader| {
            attr.set_exclude_host(attr.exclude_host() & u64::from(thread.guest_only));
            PerfEvent::open(attr, thread.number, leader)
        };
        let leader = open(event.leader(core), None)?;
        let members = event
            .members(core.pmu)
            .map(|attr| open(attr, Some(&leader)));
        let members: Vec<_> = members.collect::<Result<_, _>>()?;
        let mut ring = None;
        if members.is_empty() {
            (thread.kick).map_or(Ok(()), |kick| leader.kick_on_overflow(kick))?;
            ring = RingBuffer::map_overwriting(&leader).ok();
        }
        Ok(Self {
            ring,
            members,
            leader,
            count: 0,
            overflow: ENDLESS,
        })
    }

    /// Adds this part's counts to `sum`.
    fn add_to(&mut self, sum: &mut Topdown, own_thread: bool) -> Option<()> {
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
        self.count = words[1];
        let totals = [&mut sum.slots].into_iter().chain(&mut sum.metrics);
        for (total, count) in totals.zip(&words[1..]) {
            *total = total.wrapping_add(*count);
        }
        Some(())
    }
}

impl HostCounter for PerfCounter {
    fn open(machine: &Machine, event: &HostEvent, thread: Thread) -> io::Result<Self> {
        let part = |core| Part::open(event, core, thread);
        Ok(Self {
            parts: machine.cores().map(part).collect::<Result<_, _>>()?,
            thread: thread.id,
        })
    }

    fn set_enabled(&mut self, enabled: bool) -> io::Result<()> {
        (self.parts.iter()).try_for_each(|part| part.leader.set_enabled(enabled))
    }

    fn set_period(&mut self, period: u64) -> io::Result<()> {
        self.parts.iter_mut().try_for_each(|part| {
            part.overflow = part.count.saturating_add(period);
            part.leader.set_period(period)
        })
    }

    fn read(&mut self) -> Option<Topdown> {
        // State may be saved on another thread, whose processor holds other counters.
        let own_thread = Some(thread::current().id()) == self.thread;
        let mut sum = Topdown::default();
        (self.parts.iter_mut()).try_for_each(|part| part.add_to(&mut sum, own_thread))?;
        Some(sum)
    }

    fn has_overflowed(&self) -> bool {
        self.parts.iter().any(|part| part.count >= part.overflow)
    }

    fn take_log(&mut self) -> Option<Log> {
        let rings = self.parts.iter_mut().filter_map(|part| part.ring.as_mut());
        rings.map(RingBuffer::take_log).reduce(|a, b| Log {
            overflows: a.overflows + b.overflows,
            throttles: a.throttles + b.throttles,
        })
    }
}
