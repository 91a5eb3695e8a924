// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A timer that kicks one thread.

use std::time::Duration;
use std::{io, mem, ptr};

/// A vCPU's thread, and the signal that takes it out of the guest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kick {
    pub(crate) thread: libc::pid_t,
    pub(crate) signal: libc::c_int,
}

impl Kick {
    pub(crate) fn of_this_thread(signal: libc::c_int) -> Self {
        // SAFETY: gettid takes no argument and cannot fail.
        let thread = unsafe { libc::gettid() };
        Self { thread, signal }
    }
}

/// A one-shot timer on the monotonic clock.
#[derive(Debug)]
pub(crate) struct Timer(libc::timer_t);

// SAFETY: a timer's ID belongs to the process, and is valid on each of its threads.
unsafe impl Send for Timer {}

impl Timer {
    pub(crate) fn new(kick: Kick) -> io::Result<Self> {
        // SAFETY: `sigevent` is plain data, for which zero is valid.
        let mut event: libc::sigevent = unsafe { mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = kick.signal;
        event.sigev_notify_thread_id = kick.thread;
        let mut id = ptr::null_mut();
        // SAFETY: both pointers are to live values of the right type.
        match unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut id) } {
            0 => Ok(Self(id)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Kicks once after `wait`, or never. Replaces the earlier setting.
    pub(crate) fn set(&self, wait: Option<Duration>) -> io::Result<()> {
        let wait = wait.map_or(Duration::ZERO, |wait| wait.max(Duration::from_nanos(1)));
        // SAFETY: `itimerspec` is plain data, for which zero is valid.
        let mut setting: libc::itimerspec = unsafe { mem::zeroed() };
        setting.it_value.tv_sec = wait.as_secs().min(i32::MAX as u64) as _;
        setting.it_value.tv_nsec = wait.subsec_nanos().into();
        // SAFETY: the ID is a live timer's, and the old setting may be null.
        match unsafe { libc::timer_settime(self.0, 0, &setting, ptr::null_mut()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: the ID is a live timer's, and is not used again.
        unsafe { libc::timer_delete(self.0) };
    }
}
