// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Passes a beat from outside the emulated host on to each of its CPUs.
//!
//! QEMU 10.0 changes a CPU's interrupt requests without a lock when it enters or leaves a guest, and
//! so loses one now and then. The interrupt waits in the APIC until another arrives. If it was the
//! one-shot timer's, none ever does.

use std::fs::File;
use std::io::{self, Read};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::ending::{self, outrank_the_command};

/// A beat interrupts one CPU, and this thread then visits the others. A beat that is not zero says
/// that the time is up.
pub fn spread(mut port: File) -> io::Result<()> {
    let cpus = sched_getaffinity(None)?;
    // A busy CPU is interrupted only for a thread that outranks its own.
    outrank_the_command()?;
    let mut beats = [0; 512];
    while let len @ 1.. = port.read(&mut beats)? {
        if beats[..len].iter().any(|&beat| beat != 0) {
            ending::begin();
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
