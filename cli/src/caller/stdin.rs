// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Passes standard input on, and leaves what the command does not read to whoever reads next.
//!
//! The agent has to fill its pipe before it knows that the command will read. So bytes are only
//! copied at first, and taken once the agent asks for more or says how many were read.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::pipe::{SpliceFlags, splice, tee};
use rustix::termios::{LocalModes, tcgetattr};

use super::outbox::Outbox;
use super::terminal::is_in_foreground;
use crate::output;
use crate::protocol::order::{MAX_BYTES, Order};

/// How a source can be read without taking anything.
enum Kind {
    /// At any offset from this one.
    File(u64),
    Pipe,
    /// It cannot.
    Other,
}

struct Source {
    file: File,
    kind: Kind,
    /// The bytes that have been taken from a pipe.
    taken: Mutex<u64>,
}

impl Source {
    fn new(mut file: File) -> io::Result<Self> {
        let kind = match file.metadata()?.file_type() {
            kind if kind.is_file() => file.stream_position().map_or(Kind::Other, Kind::File),
            kind if kind.is_fifo() => Kind::Pipe,
            _ => Kind::Other,
        };
        let taken = Mutex::default();
        Ok(Self { file, kind, taken })
    }

    /// Takes all that precedes `offset`, which has been copied.
    fn take_up_to(&self, offset: u64) -> io::Result<()> {
        let mut taken = self.taken.lock().expect("no panic");
        match self.kind {
            Kind::File(start) => {
                (&self.file).seek(SeekFrom::Start(start.saturating_add(offset)))?;
            }
            Kind::Pipe if offset > *taken => {
                let (null, len) = (
                    File::create("/dev/null")?,
                    (offset - *taken).min(MAX_BYTES as u64),
                );
                splice(
                    &self.file,
                    None,
                    null,
                    None,
                    len as usize,
                    SpliceFlags::NONBLOCK,
                )?;
                *taken = offset;
            }
            Kind::Pipe | Kind::Other => {}
        }
        Ok(())
    }

    /// Waits for bytes at `offset`, and returns up to `len` of them.
    fn copy(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        self.take_up_to(offset)?;
        self.wait()?;
        let mut bytes = vec![0; len];
        let len = match self.kind {
            Kind::File(start) => self.file.read_at(&mut bytes, start + offset)?,
            Kind::Pipe => {
                let (mut copy, into) = io::pipe()?;
                tee(&self.file, into, len, SpliceFlags::empty())?;
                copy.read(&mut bytes)?
            }
            Kind::Other => (&self.file).read(&mut bytes)?,
        };
        bytes.truncate(len);
        Ok(bytes)
    }

    /// A terminal's keys are not ours in the background, or while a pager has turned off its lines.
    fn wait(&self) -> io::Result<()> {
        let has_lines =
            |settings: rustix::termios::Termios| settings.local_modes.contains(LocalModes::ICANON);
        loop {
            retry_on_intr(|| poll(&mut [PollFd::new(&self.file, PollFlags::IN)], None))?;
            if !self.file.is_terminal()
                || is_in_foreground() && tcgetattr(&self.file).map_or(true, has_lines)
            {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(100));
        }
    }
}

pub struct Stdin {
    source: Arc<Source>,
    wishes: SyncSender<usize>,
}

impl Stdin {
    pub fn start(outbox: Arc<Outbox>) -> io::Result<Self> {
        let source = Arc::new(Source::new(
            io::stdin().as_fd().try_clone_to_owned()?.into(),
        )?);
        let ((wishes, wished), theirs) = (mpsc::sync_channel::<usize>(1), source.clone());
        thread::spawn(move || {
            let mut offset = 0;
            for len in wished {
                let bytes = theirs
                    .copy(offset, len.clamp(1, MAX_BYTES))
                    .unwrap_or_else(|error| {
                        // `nohup` leaves one that is not open for reading.
                        if error.raw_os_error() != Some(libc::EBADF) {
                            output::say(format_args!("cannot read standard input: {error}"));
                        }
                        Vec::new()
                    });
                offset += bytes.len() as u64;
                outbox.post(Order::Input(bytes), Duration::MAX);
            }
        });
        Ok(Self { source, wishes })
    }

    /// Posts up to `len` more bytes, once there are any.
    pub fn want(&self, len: usize) {
        // The agent asks for one piece at a time.
        let _ = self.wishes.try_send(len);
    }

    /// The command has `read` this many bytes in all.
    pub fn settle(self, read: u64) {
        // Another reader may have taken them.
        let _ = self.source.take_up_to(read);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn what_the_command_has_not_read_stays_in_a_file_or_a_pipe() {
        let (mut file, (pipe, mut writer)) = (tempfile::tempfile().unwrap(), io::pipe().unwrap());
        file.write_all(b"--abcdefgh").unwrap();
        file.seek(SeekFrom::Start(2)).unwrap();
        writer.write_all(b"abcdefgh").unwrap();
        drop(writer);
        for file in [file, OwnedFd::from(pipe).into()] {
            let source = Source::new(file).unwrap();
            assert_eq!(source.copy(0, 3).unwrap(), b"abc");
            assert_eq!(source.copy(3, 9).unwrap(), b"defgh");
            source.take_up_to(5).unwrap();
            assert_eq!(io::read_to_string(&source.file).unwrap(), "fgh");
        }
    }
}
