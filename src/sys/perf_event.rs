// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One open `perf_event`.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, perf_event_attr};
use perf_event_open_sys::{bindings, perf_event_open};
use zerocopy::IntoBytes;

use super::timer::Kick;

// From <asm-generic/fcntl.h>; the libc crate lacks them.
const F_SETSIG: libc::c_int = 10;
const F_SETOWN_EX: libc::c_int = 15;
const F_OWNER_TID: libc::c_int = 0;

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    match result {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}

/// An event that follows one thread.
#[derive(Debug)]
pub(crate) struct PerfEvent(File);

impl PerfEvent {
    pub(crate) fn open(
        attr: perf_event_attr,
        thread: libc::pid_t,
        leader: Option<&Self>,
    ) -> io::Result<Self> {
        Self::open_on(attr, thread, -1, leader)
    }

    /// Minus one stands for every thread, or for every CPU.
    pub(crate) fn open_on(
        mut attr: perf_event_attr,
        thread: libc::pid_t,
        cpu: libc::c_int,
        leader: Option<&Self>,
    ) -> io::Result<Self> {
        attr.size = size_of::<perf_event_attr>() as u32;
        let group = leader.map_or(-1, |leader| leader.0.as_raw_fd());
        let flags = PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: `attr` is live and writable, and states its own size.
        let fd = check(unsafe { perf_event_open(&mut attr, thread, cpu, group, flags) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(fd) }))
    }

    /// Makes each overflow send `kick`.
    pub(crate) fn kick_on_overflow(&self, kick: Kick) -> io::Result<()> {
        let fd = self.0.as_raw_fd();
        let owner = [F_OWNER_TID, kick.thread];
        // SAFETY: `owner` has the layout of `struct f_owner_ex`; the other calls take integers.
        unsafe {
            check(libc::fcntl(fd, F_SETOWN_EX, &owner))?;
            check(libc::fcntl(fd, F_SETSIG, kick.signal))?;
            check(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC)).map(drop)
        }
    }

    pub(crate) fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        let request = if enabled {
            bindings::ENABLE
        } else {
            bindings::DISABLE
        };
        // SAFETY: both requests take an integer of flags.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, 0) }).map(drop)
    }

    /// Fills `words` as the event's `read_format` says. A pinned event that has lost its counter
    /// gives [`io::ErrorKind::UnexpectedEof`].
    pub(crate) fn read(&self, words: &mut [u64]) -> io::Result<()> {
        (&self.0).read_exact(words.as_mut_bytes())
    }

    /// Starts a new period now.
    pub(crate) fn set_period(&self, period: u64) -> io::Result<()> {
        // SAFETY: the request reads one `u64` through its argument.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), bindings::PERIOD as _, &period) }).map(drop)
    }
}

impl AsRawFd for PerfEvent {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
