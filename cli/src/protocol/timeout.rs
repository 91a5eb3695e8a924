// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A machine's time limit.
//!
//! When the time is up, a machine that has files to finish or send is asked to end its command
//! first. It is stopped if it does not, however it behaves.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{process, thread};

use serde::{Deserialize, Serialize};

use crate::{exit, output};

/// How long the command has between SIGTERM and SIGKILL. `perf record` needs it to finish its file.
pub const TIME_TO_END: Duration = Duration::from_secs(10);
/// How long the machine has for that, and to start sending.
const TIME_TO_ANSWER: Duration = Duration::from_secs(30);
/// Each this many bytes of files earn it a second more.
const BYTES_PER_SECOND: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timeout {
    /// How long the machine may boot and run its command.
    pub limit: Duration,
    /// The most bytes of files that it can send, if any of its files outlive it.
    pub files: Option<u64>,
}

impl Timeout {
    /// The limit of a machine that sends no files.
    pub fn plain(limit: Duration) -> Self {
        Self { limit, files: None }
    }

    /// When to stop a machine that has `sent` this many bytes of files.
    pub fn hard_stop(self, sent: u64) -> Duration {
        let earned = |most: u64| Duration::from_secs(sent.min(most) / BYTES_PER_SECOND);
        let grace = self.files.map(|most| TIME_TO_ANSWER + earned(most));
        self.limit + grace.unwrap_or_default()
    }

    /// The longest that the machine may run.
    pub fn longest(self) -> Duration {
        self.hard_stop(u64::MAX)
    }

    /// Keeps our own output from holding back the machine's files.
    pub fn limit_output(self) {
        if self.files.is_some() {
            output::give_up_after(self.limit);
        }
    }

    /// Ends the process soon after the machine should have stopped, unless the returned guard is
    /// dropped first.
    ///
    /// Machines stop themselves, but cannot while they are blocked on output that nobody reads.
    /// For the same reason this prints nothing.
    pub fn backstop(self) -> impl Sized {
        const GRACE: Duration = Duration::from_secs(5);
        self.limit_output();
        let (guard, dropped) = mpsc::channel::<()>();
        thread::spawn(move || {
            if dropped.recv_timeout(self.longest() + GRACE) == Err(RecvTimeoutError::Timeout) {
                process::exit(exit::TIMED_OUT.into());
            }
        });
        guard
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_files_that_fit_in_the_machine_earn_it_time() {
        let limit = Duration::from_secs(7);
        assert_eq!(Timeout::plain(limit).longest(), limit);
        let files = Some(400 << 20);
        let stop = |sent| Timeout { limit, files }.hard_stop(sent).as_secs();
        assert_eq!([0, 40 << 20, u64::MAX].map(stop), [37, 57, 237]);
    }
}
