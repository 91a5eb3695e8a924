// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The clock that runs only while the calling thread is on a CPU.

use std::time::Duration;

pub(crate) fn thread_time() -> Duration {
    // SAFETY: `timespec` is plain data, for which zero is valid.
    let mut time: libc::timespec = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to a live value. Every Linux has this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
