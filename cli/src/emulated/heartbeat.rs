// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Interrupts each CPU of the emulated host at intervals, from outside it.
//!
//! QEMU 10.0 changes a CPU's interrupt requests without a lock when it enters or leaves a guest, and
//! so loses one now and then. The interrupt waits in the APIC until another arrives. If it was the
//! one-shot timer's, none ever does.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{SendFlags, send};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The longest that a lost interrupt waits.
pub const INTERVAL: Duration = Duration::from_millis(100);

/// Sends a beat to the agent's port. A machine that is not listening does without.
pub fn beat(channel: &UnixStream) {
    let _ = send(channel, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

/// Runs in the emulated host. A beat interrupts one CPU, and this thread then visits the others.
pub fn spread(mut port: File) -> io::Result<()> {
    let cpus = sched_getaffinity(None)?;
    // A busy CPU is interrupted only for a thread that outranks its own.
    // SAFETY: the struct holds only numbers. Which ones depends on the C library.
    let mut priority: libc::sched_param = unsafe { std::mem::zeroed() };
    priority.sched_priority = 1;
    // SAFETY: `priority` is live, and is only read.
    match unsafe { libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_FIFO, &priority) }
    {
        0 => {}
        error => return Err(io::Error::from_raw_os_error(error)),
    }
    while port.read(&mut [0; 512])? > 0 {
        for cpu in (0..CpuSet::MAX_CPU).filter(|cpu| cpus.is_set(*cpu)) {
            let mut only = CpuSet::new();
            only.set(cpu);
            // The command may have taken the CPU offline.
            let _ = sched_setaffinity(None, &only);
        }
    }
    Ok(())
}
