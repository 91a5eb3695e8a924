// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Measures the CPU time that a vCPU spends in the guest.

use std::time::{Duration, Instant};

use crate::sys::thread_time;

/// A run this much longer than a bare trap may include a halt or a preemption.
const LONG_RUN: Duration = Duration::from_micros(200);

/// Times each run by the wall clock, which needs no system call. Only after a long run does it ask
/// the kernel how much of that time the thread was off the CPU.
pub(super) struct Stopwatch {
    trap_cost: Duration,
    started: Option<Instant>,
    stopped: Instant,
    /// The wall clock and the thread's CPU time, read together.
    mark: (Instant, Duration),
}

impl Stopwatch {
    pub(super) fn new(trap_cost: Duration) -> Self {
        let now = Instant::now();
        Self {
            trap_cost,
            started: None,
            stopped: now,
            mark: (now, thread_time()),
        }
    }

    pub(super) fn trap_cost(&self) -> Duration {
        self.trap_cost
    }

    pub(super) fn start(&mut self, now: Instant) {
        if now - self.stopped > self.trap_cost + LONG_RUN {
            self.mark = (Instant::now(), thread_time());
        }
        self.started = Some(Instant::now());
    }

    /// The guest's nanoseconds since `start`, without the cost of entering and leaving it.
    pub(super) fn stop(&mut self, now: Instant) -> u64 {
        let Some(started) = self.started.take() else {
            return 0;
        };
        self.stopped = now;
        let mut run = (now - started).saturating_sub(self.trap_cost);
        if run > self.trap_cost + LONG_RUN {
            let mark = (Instant::now(), thread_time());
            let on_cpu = mark.1.saturating_sub(self.mark.1);
            run = run.saturating_sub((mark.0 - self.mark.0).saturating_sub(on_cpu));
            self.mark = mark;
        }
        run.as_nanos() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_off_the_cpu_is_not_the_guests() {
        let mut stopwatch = Stopwatch::new(Duration::ZERO);
        let before = thread_time();
        stopwatch.start(Instant::now());
        while thread_time() - before < Duration::from_millis(2) {}
        std::thread::sleep(Duration::from_millis(20));
        let measured = Duration::from_nanos(stopwatch.stop(Instant::now()));
        assert!(
            measured <= thread_time() - before + LONG_RUN,
            "{measured:?}"
        );
    }
}
