// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Ends the command when the machine's time is up, so that its files can still be finished
//! and sent.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::protocol::timeout::TIME_TO_END;

static BEGUN: AtomicBool = AtomicBool::new(false);

/// Whether the command has been told to end.
pub fn has_begun() -> bool {
    BEGUN.load(Ordering::SeqCst)
}

/// Tells every process to end, and kills those that have not done so in time.
pub fn begin() {
    if !BEGUN.swap(true, Ordering::SeqCst) {
        signal_all(libc::SIGTERM);
        signal_all(libc::SIGCONT);
        thread::spawn(|| {
            thread::sleep(TIME_TO_END);
            signal_all(libc::SIGKILL);
        });
    }
}

/// Signals every process but the agent.
pub fn signal_all(signal: i32) {
    // SAFETY: `kill` touches no memory. As init, this process is spared.
    unsafe { libc::kill(-1, signal) };
}

/// Lets this thread run at once, however busy the machine is.
pub fn outrank_the_command() -> io::Result<()> {
    // SAFETY: the struct holds only numbers. Which ones depends on the C library.
    let mut priority: libc::sched_param = unsafe { std::mem::zeroed() };
    priority.sched_priority = 99;
    // SAFETY: `priority` is live, and is only read.
    match unsafe { libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_FIFO, &priority) }
    {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(error)),
    }
}
