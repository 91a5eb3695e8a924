// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Ends the command when the machine's time is up, so that its files can still be sent.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rustix::termios::tcgetattr;

use crate::protocol::timeout::TIME_TO_END;

static BEGUN: AtomicBool = AtomicBool::new(false);

/// Whether the command has been told to end.
pub fn has_begun() -> bool {
    BEGUN.load(Ordering::SeqCst)
}

/// Starts a thread that ends every process once `asked` returns true.
pub fn end_when(asked: impl FnOnce() -> bool + Send + 'static) {
    thread::spawn(|| {
        // Without it, the thread only runs later.
        let _ = outrank_the_command();
        if asked() {
            BEGUN.store(true, Ordering::SeqCst);
            signal_all(libc::SIGTERM);
            signal_all(libc::SIGCONT);
            thread::sleep(TIME_TO_END);
            signal_all(libc::SIGKILL);
        }
    });
}

/// Waits for the end of file that our VMM types on the serial port. No exit is taken meanwhile.
pub fn asked_on_serial_port() -> bool {
    let wait = || -> io::Result<()> {
        let mut options = File::options();
        let options = options.read(true).custom_flags(libc::O_NOCTTY);
        let mut port = options.open("/dev/ttyS0")?;
        let _len = port.read(&mut [0])?;
        // A hangup ends the read too, and makes this fail.
        Ok(tcgetattr(&port).map(drop)?)
    };
    wait().is_ok()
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
