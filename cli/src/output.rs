// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Our standard streams, and files of results. A reader that has stalled must not keep a machine
//! from sending its files, so once the time is up, what it does not take is dropped.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// The environment variable that filters log lines, in `env_logger`'s syntax.
pub const LOG_VARIABLE: &str = "VM_PMU_LOG";

/// A reader that takes nothing for this long has stalled.
const STALL: Duration = Duration::from_secs(5);

static LIMIT: OnceLock<(Instant, Duration)> = OnceLock::new();
static RAW: AtomicBool = AtomicBool::new(false);
static STALLED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

/// Says whether standard error is a raw terminal, on which a line needs a carriage return too.
pub fn set_raw(raw: bool) {
    RAW.store(raw, Ordering::Relaxed);
}

/// Drops output that has stalled once `limit` has passed. Only the first call counts.
pub fn give_up_after(limit: Duration) {
    LIMIT.get_or_init(|| (Instant::now(), limit));
}

/// The limit, if output was dropped for it.
pub fn dropped_after() -> Option<Duration> {
    let stalled = STALLED.iter().any(|flag| flag.load(Ordering::Relaxed));
    LIMIT.get().filter(|_| stalled).map(|(_, limit)| *limit)
}

/// Creates a file that the user named for a result. Opening a FIFO waits for its reader.
pub fn create(path: &Path) -> Result<File> {
    let (sender, opened) = mpsc::channel();
    let owned = path.to_owned();
    thread::spawn(move || sender.send(File::create(owned)));
    let unread = |_| {
        Err(io::Error::other(
            "it does not open, as with a FIFO that nothing reads",
        ))
    };
    let file = opened.recv_timeout(STALL).unwrap_or_else(unread);
    file.with_context(|| format!("cannot write to {}", path.display()))
}

/// Prints one of our own messages, whatever the log's level.
pub fn say(message: impl std::fmt::Display) {
    // There is nowhere to report that standard error is closed.
    let _ = Output::Stderr.write_all(format!("vm-pmu: {message}\n").as_bytes());
}

/// A standard stream, without a buffer.
#[derive(Clone, Copy)]
pub enum Output {
    Stdout,
    Stderr,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let stalled = &STALLED[*self as usize];
        match self {
            Self::Stdout => write(io::stdout().lock(), bytes, stalled),
            Self::Stderr if RAW.load(Ordering::Relaxed) => {
                let line = bytes
                    .split(|&byte| byte == b'\n')
                    .next()
                    .unwrap_or_default();
                match bytes {
                    [b'\n', ..] => write(io::stderr().lock(), b"\r\n", stalled).map(|_| 1),
                    _ => write(io::stderr().lock(), line, stalled),
                }
            }
            Self::Stderr => write(io::stderr().lock(), bytes, stalled),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write(stream: impl AsFd, bytes: &[u8], stalled: &AtomicBool) -> io::Result<usize> {
    let Some(&(start, limit)) = LIMIT.get() else {
        return Ok(rustix::io::write(stream, bytes)?);
    };
    let deadline = (start + limit).max(Instant::now() + STALL);
    while !stalled.load(Ordering::Relaxed) {
        let left = deadline.saturating_duration_since(Instant::now());
        let left = left.try_into().map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&stream, PollFlags::OUT)], Some(&left)) {
            Ok(0) => stalled.store(true, Ordering::Relaxed),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
            Ok(_) => {
                // A pipe that is ready takes this much without blocking.
                let len = bytes.len().min(libc::PIPE_BUF);
                return Ok(rustix::io::write(stream, &bytes[..len])?);
            }
        }
    }
    Ok(bytes.len())
}
