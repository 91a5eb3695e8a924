// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the main thread waits for.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use vmm_sys_util::eventfd::EventFd;

#[derive(Debug, PartialEq, Eq)]
pub enum Woken {
    Ended,
    Bell,
    /// The time has passed, or a signal has cut it short.
    Time,
}

/// Sleeps until `ended` is signalled, the `bell` rings or `timeout` passes.
pub fn next(ended: &EventFd, bell: Option<&File>, timeout: Option<Duration>) -> Result<Woken> {
    // SAFETY: `ended` keeps the descriptor open.
    let ended = unsafe { BorrowedFd::borrow_raw(ended.as_raw_fd()) };
    let mut files = vec![PollFd::new(&ended, PollFlags::IN)];
    files.extend(bell.map(|bell| PollFd::new(bell, PollFlags::IN)));
    let timeout = timeout.map(TryInto::try_into).transpose()?;
    match (poll(&mut files, timeout.as_ref()), bell) {
        (Ok(0) | Err(Errno::INTR), _) => Ok(Woken::Time),
        (Err(error), _) => Err(error.into()),
        (Ok(_), Some(mut bell)) if files[0].revents().is_empty() => {
            ensure!(bell.read(&mut [0; 64])? > 0, "the link has closed");
            Ok(Woken::Bell)
        }
        (Ok(_), _) => Ok(Woken::Ended),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, Write};
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn the_wait_ends_with_the_bell_the_time_or_a_vcpu() {
        let (ended, (bell, mut rope)) = (EventFd::new(0).unwrap(), io::pipe().unwrap());
        let bell = File::from(OwnedFd::from(bell));
        let wait = |timeout| next(&ended, Some(&bell), timeout).unwrap();
        rope.write_all(b"\0\0").unwrap();
        assert_eq!(wait(None), Woken::Bell);
        assert_eq!(wait(Some(Duration::from_millis(1))), Woken::Time);
        ended.write(1).unwrap();
        assert_eq!(wait(None), Woken::Ended);
    }
}
