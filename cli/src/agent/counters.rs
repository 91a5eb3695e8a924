// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Counts a command in ring 3, from its `execve` on, as `perf stat` does.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::FromRawFd;

use anyhow::{Context, Result, ensure};
use perf_event_open_sys::bindings::{
    PERF_COUNT_HW_BRANCH_INSTRUCTIONS, PERF_COUNT_HW_INSTRUCTIONS, PERF_FLAG_FD_CLOEXEC,
    PERF_FORMAT_TOTAL_TIME_ENABLED, PERF_FORMAT_TOTAL_TIME_RUNNING,
};
use perf_event_open_sys::perf_event_open;

use crate::protocol::order::Counts;
use crate::selftest::guest::event::generic;

/// Events that every later child of this thread inherits.
pub struct Counters {
    instructions: File,
    branches: File,
}

impl Counters {
    pub fn open() -> Result<Self> {
        let open = |event| open(event).context("the guest cannot count");
        Ok(Self {
            instructions: open(PERF_COUNT_HW_INSTRUCTIONS)?,
            branches: open(PERF_COUNT_HW_BRANCH_INSTRUCTIONS)?,
        })
    }

    pub fn read(&self) -> Result<Counts> {
        Ok(Counts {
            instructions: read(&self.instructions)?,
            branches: read(&self.branches)?,
        })
    }
}

fn open(event: u32) -> io::Result<File> {
    let mut attr = generic(event);
    attr.read_format = (PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING).into();
    attr.set_inherit(1);
    attr.set_disabled(1);
    attr.set_enable_on_exec(1);
    // SAFETY: `attr` is as large as it says, and a new descriptor has no other owner.
    unsafe {
        match perf_event_open(&mut attr, 0, -1, -1, PERF_FLAG_FD_CLOEXEC.into()) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(File::from_raw_fd(descriptor)),
        }
    }
}

fn read(mut event: &File) -> Result<u64> {
    let mut words = [[0; 8]; 3];
    event.read_exact(words.as_flattened_mut())?;
    let [count, enabled, running] = words.map(u64::from_ne_bytes);
    ensure!(
        running == enabled,
        "the command took the counters for itself, so its count is incomplete"
    );
    Ok(count)
}
