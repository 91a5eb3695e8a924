// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What kicks the vCPU for the clock.

use std::io;
use std::time::Duration;

use perf_event_open_sys::bindings::{PERF_COUNT_SW_CPU_CLOCK, PERF_TYPE_SOFTWARE, perf_event_attr};

use crate::sys::PerfEvent;
use crate::sys::{Kick, Timer};

enum Kind {
    /// Runs only while the thread does, so it leaves an idle vCPU alone.
    Event(PerfEvent),
    Timer(Timer),
}

/// A `cpu-clock` event or, where the host denies one that sees the guest, a timer.
pub(crate) struct Pacer {
    kind: Kind,
    set: bool,
}

impl Pacer {
    /// Opens the event. One that excludes the kernel would never fire in the guest, as the host
    /// takes that for kernel time, so `perf_event_paranoid` of 2 or more refuses it.
    pub(crate) fn open_event(thread: libc::pid_t) -> io::Result<PerfEvent> {
        let mut attr = perf_event_attr {
            type_: PERF_TYPE_SOFTWARE,
            config: PERF_COUNT_SW_CPU_CLOCK.into(),
            ..perf_event_attr::default()
        };
        attr.__bindgen_anon_1.sample_period = 1 << 30;
        attr.set_disabled(1);
        PerfEvent::open(attr, thread, None)
    }

    pub(super) fn new(kick: Kick) -> io::Result<Self> {
        let kind = match Self::open_event(kick.thread) {
            Ok(event) => {
                event.kick_on_overflow(kick)?;
                Kind::Event(event)
            }
            Err(_) => Kind::Timer(Timer::new(kick)?),
        };
        Ok(Self { kind, set: false })
    }

    pub(super) fn is_set(&self) -> bool {
        self.set
    }

    /// Kicks after `wait`, and perhaps again after each further `wait`.
    pub(super) fn set(&mut self, wait: Option<Duration>) -> io::Result<()> {
        let was_set = std::mem::replace(&mut self.set, wait.is_some());
        match &self.kind {
            Kind::Timer(timer) => timer.set(wait),
            Kind::Event(event) => {
                if was_set != self.set {
                    event.set_enabled(self.set)?;
                }
                // Only a running event forgets what was left of its last period.
                wait.map_or(Ok(()), |wait| event.set_period(wait.as_nanos() as u64))
            }
        }
    }
}
