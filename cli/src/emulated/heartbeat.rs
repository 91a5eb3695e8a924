// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Interrupts each CPU of the emulated host at intervals, from outside it.
//!
//! QEMU 10.0 changes a CPU's interrupt requests without a lock when it enters or leaves a guest, and
//! so loses one now and then. The interrupt waits in the APIC until another arrives. If it was the
//! one-shot timer's, none ever does.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Sender;
use std::time::Duration;

use rustix::net::{SendFlags, send};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::ending::outrank_the_command;

/// The longest that a lost interrupt waits.
pub const INTERVAL: Duration = Duration::from_millis(100);

/// Sends a beat to the agent's port, which also says whether the command must end. A machine that
/// is not listening does without.
pub fn beat(channel: &UnixStream, time_is_up: bool) {
    let _ = send(
        channel,
        &[time_is_up.into()],
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    );
}

/// Runs in the emulated host. A beat interrupts one CPU, and this thread then visits the others.
pub fn spread(mut port: File, time_is_up: Sender<()>) -> io::Result<()> {
    let cpus = sched_getaffinity(None)?;
    // A busy CPU is interrupted only for a thread that outranks its own.
    outrank_the_command()?;
    let mut beats = [0; 512];
    while let len @ 1.. = port.read(&mut beats)? {
        if beats[..len].contains(&true.into()) {
            // It fails once the first has been taken.
            let _ = time_is_up.send(());
        }
        for cpu in (0..CpuSet::MAX_CPU).filter(|cpu| cpus.is_set(*cpu)) {
            let mut only = CpuSet::new();
            only.set(cpu);
            // The command may have taken the CPU offline.
            let _ = sched_setaffinity(None, &only);
        }
    }
    Ok(())
}
