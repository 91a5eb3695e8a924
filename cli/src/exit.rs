// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! How the command ends: its own exit statuses, which follow timeout(1), and its time limit.

use std::time::Duration;
use std::{fmt, io, process, thread};

/// The time limit passed.
pub const TIMED_OUT: u8 = 124;
/// The failure is ours or the machine's, and not CMD's.
pub const FAILED: u8 = 125;
/// CMD exists but cannot be executed.
pub const NOT_EXECUTABLE: u8 = 126;
/// CMD does not exist.
pub const NOT_FOUND: u8 = 127;

/// The status that a shell gives a process that `signal` ended.
pub const fn signalled(signal: i32) -> u8 {
    128 | signal as u8
}

/// A machine ran past its time limit.
#[derive(Debug)]
pub struct TimedOut(pub Duration);

impl fmt::Display for TimedOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "timed out after {} s", self.0.as_secs_f64())
    }
}

impl std::error::Error for TimedOut {}

/// The reader of our output has gone, as `head` does.
#[derive(Debug)]
pub struct OutputClosed;

impl fmt::Display for OutputClosed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        io::ErrorKind::BrokenPipe.fmt(f)
    }
}

impl std::error::Error for OutputClosed {}

/// The context of a failure to write the results to this place.
#[derive(Debug)]
pub struct CannotWrite(pub String);

impl fmt::Display for CannotWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot write to {}", self.0)
    }
}

/// Whether the machine's console may explain `error`.
pub fn concerns_machine(error: &anyhow::Error) -> bool {
    !error.is::<OutputClosed>() && !error.is::<CannotWrite>()
}

/// This program, run in the emulated host, ended with this status.
#[derive(Debug)]
pub struct Relayed(pub u8);

impl fmt::Display for Relayed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the VMM ended with status {}", self.0)
    }
}

impl std::error::Error for Relayed {}

/// Prints `error` and returns the exit status for it.
pub fn report(error: &anyhow::Error) -> u8 {
    if error.is::<OutputClosed>() {
        return signalled(libc::SIGPIPE);
    }
    // It has said why, unless a signal ended it.
    if let Some(&Relayed(status @ ..128)) = error.downcast_ref() {
        return status;
    }
    eprintln!("vm-pmu: {error:#}");
    if error.is::<TimedOut>() {
        TIMED_OUT
    } else {
        FAILED
    }
}

/// Ends the process soon after `limit` unless the returned guard is dropped first.
///
/// Machines stop themselves at their limit, but cannot while they are blocked on output that
/// nobody reads. For the same reason this prints nothing.
pub fn backstop(limit: Option<Duration>) -> impl Sized {
    const GRACE: Duration = Duration::from_secs(5);
    let (guard, dropped) = std::sync::mpsc::channel::<()>();
    if let Some(limit) = limit {
        thread::spawn(move || {
            let waited = dropped.recv_timeout(limit + GRACE);
            if waited == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                process::exit(TIMED_OUT.into());
            }
        });
    }
    guard
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn statuses_follow_the_cause() {
        let timed_out = anyhow!(TimedOut(Duration::from_secs(1))).context("while booting");
        assert_eq!(report(&timed_out), 124);
        assert_eq!(report(&anyhow!("anything else")), 125);
        assert_eq!(report(&OutputClosed.into()), 141);
    }
}
