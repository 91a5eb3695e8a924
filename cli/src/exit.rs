// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! How the command ends: its own exit statuses, which follow timeout(1).

use std::time::Duration;
use std::{fmt, io};

use crate::output;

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

/// This program, run in the emulated host or for a turn, ended with this status.
#[derive(Debug)]
pub struct Relayed(pub u8);

impl fmt::Display for Relayed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            status @ ..128 => write!(f, "the VMM ended with status {status}"),
            status => write!(f, "signal {} ended the VMM", status - 128),
        }
    }
}

impl std::error::Error for Relayed {}

/// Turns the status of such a process into a result.
pub fn relayed(status: u8) -> anyhow::Result<()> {
    anyhow::ensure!(status == 0, Relayed(status));
    Ok(())
}

/// Whether the time limit caused `error`, in this process or another.
pub fn is_timeout(error: &anyhow::Error) -> bool {
    error.is::<TimedOut>() || matches!(error.downcast_ref(), Some(Relayed(TIMED_OUT)))
}

/// Prints `error` and returns the exit status for it.
pub fn report(error: &anyhow::Error) -> u8 {
    if error.is::<OutputClosed>() {
        return signalled(libc::SIGPIPE);
    }
    // It has said why, unless a signal ended it.
    if let Some(&Relayed(status @ ..128)) = error.downcast_ref() {
        return status;
    }
    output::say(format_args!("{error:#}"));
    if error.is::<TimedOut>() {
        TIMED_OUT
    } else {
        FAILED
    }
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
