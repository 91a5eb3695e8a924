// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Makes the command's standard streams.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::{mem, thread};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};
use rustix::pipe::fcntl_setpipe_size;
use rustix::process::{ioctl_tiocsctty, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::root::Root;
use crate::protocol::Kind;
use crate::protocol::job::{self, Destination, Input};
use crate::protocol::mailbox::Mailbox;
use crate::protocol::order::{MAX_BYTES, Report};

/// A pipe of one page is writable only when it is empty, so the agent never reads ahead. Once the
/// command has read this much, speed matters more.
const READ_IN_STEP: u64 = 64 << 10;
const PAGE_SIZE: usize = 4096;

/// The command's ends, and what the agent has to forward.
pub struct Streams {
    pub stdio: [OwnedFd; 3],
    pub outputs: Vec<(File, Kind)>,
    /// Whether standard input is the controlling terminal.
    pub interactive: bool,
}

/// Where the agent puts what its orders bring.
#[derive(Default)]
pub struct Inlets {
    pub input: Option<Sender<Vec<u8>>>,
    pub terminal: Option<File>,
}

/// Tells how much of standard input the command has read.
#[derive(Default)]
pub struct Meter(Option<(OwnedFd, Arc<Mutex<u64>>)>);

impl Meter {
    pub fn read(&self) -> u64 {
        self.0.as_ref().map_or(0, |(theirs, written)| {
            let written = written.lock().expect("no panic");
            written.saturating_sub(ioctl_fionread(theirs).unwrap_or(*written))
        })
    }
}

pub fn resize(terminal: &File, ws_row: u16, ws_col: u16) -> io::Result<()> {
    let size = Winsize {
        ws_row,
        ws_col,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    Ok(tcsetwinsize(terminal, size)?)
}

/// Returns our end and the command's end of a pseudoterminal that is set like the caller's.
fn open_terminal(like: &job::Terminal) -> Result<(File, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = File::from(openpt(flags).context("cannot open a terminal")?);
    unlockpt(&ours)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    resize(&ours, like.rows, like.columns)?;
    // SAFETY: The struct holds only numbers, and the call only reads it.
    unsafe {
        let mut settings: libc::termios = mem::zeroed();
        [
            settings.c_iflag,
            settings.c_oflag,
            settings.c_cflag,
            settings.c_lflag,
        ] = like.modes;
        settings.c_cc = like.characters;
        libc::tcsetattr(theirs.as_raw_fd(), libc::TCSANOW, &settings);
    }
    Ok((ours, theirs))
}

/// Our end and the command's end of a stream. Standard output is never a pipe, because `perf record`
/// would then write its data there and not to perf.data.
fn pair(is_pipe: bool) -> io::Result<(OwnedFd, OwnedFd)> {
    match is_pipe {
        true => io::pipe().map(|(reader, writer)| (reader.into(), writer.into())),
        false => UnixStream::pair().map(|(reader, writer)| (reader.into(), writer.into())),
    }
}

pub fn open(
    wanted: &job::Streams,
    root: Option<&Root>,
    mailbox: Option<Mailbox>,
) -> Result<(Streams, Inlets, Meter)> {
    let (mut outputs, mut inlets, mut meter) = (Vec::new(), Inlets::default(), Meter::default());
    let terminal = wanted.terminal.as_ref().map(open_terminal).transpose()?;
    let their_terminal = || {
        terminal
            .as_ref()
            .context("no terminal")?
            .1
            .try_clone()
            .context("no descriptor")
    };
    if let Some((ours, _)) = &terminal {
        outputs.push((ours.try_clone()?, Kind::Terminal));
        inlets.terminal = Some(ours.try_clone()?);
    }
    let stdin = match (wanted.input, mailbox) {
        (Input::Terminal, _) => {
            // The agent leads the session, so that the command's end hangs up on none of its children.
            setsid()?;
            ioctl_tiocsctty(their_terminal()?)?;
            their_terminal()?
        }
        (input @ (Input::Pipe | Input::Socket), Some(mailbox)) => {
            let (theirs, ours) = pair(input == Input::Pipe)?;
            let (written, (sender, pieces)) = (Arc::<Mutex<u64>>::default(), mpsc::channel());
            (inlets.input, meter.0) = (Some(sender), Some((theirs.try_clone()?, written.clone())));
            thread::spawn(move || feed(ours.into(), &pieces, &written, mailbox));
            theirs
        }
        _ => File::open("/dev/null")?.into(),
    };
    let mut output = |destination| -> Result<OwnedFd> {
        let (name, kind) = match destination {
            Destination::Terminal => return their_terminal(),
            Destination::Stdout => ("stdout", Kind::Stdout),
            Destination::Stderr => ("stderr", Kind::Stderr),
        };
        // Unlike a socket, a file can be opened again as /dev/stdout.
        if let Some(root) = root {
            return Ok(root.stream(name)?.into());
        }
        let (ours, theirs) = pair(kind == Kind::Stderr)?;
        outputs.push((ours.into(), kind));
        Ok(theirs)
    };
    let streams = Streams {
        stdio: [
            stdin,
            output(wanted.outputs[0])?,
            output(wanted.outputs[1])?,
        ],
        outputs,
        interactive: wanted.input == Input::Terminal,
    };
    Ok((streams, inlets, meter))
}

/// Asks for standard input whenever there is room for it, up to its end.
fn feed(
    mut pipe: File,
    pieces: &mpsc::Receiver<Vec<u8>>,
    written: &Mutex<u64>,
    mailbox: Mailbox,
) -> Result<()> {
    loop {
        let in_step = *written.lock().expect("no panic") < READ_IN_STEP;
        let len = if in_step { PAGE_SIZE } else { MAX_BYTES };
        // A socket has no such size.
        let _ = fcntl_setpipe_size(&pipe, len);
        retry_on_intr(|| poll(&mut [PollFd::new(&pipe, PollFlags::OUT)], None))?;
        mailbox.report(&Report::WantInput(len))?;
        let piece = pieces.recv()?;
        if piece.is_empty() {
            return Ok(());
        }
        for page in piece.chunks(PAGE_SIZE) {
            retry_on_intr(|| poll(&mut [PollFd::new(&pipe, PollFlags::OUT)], None))?;
            // The command may read the page and end before this thread runs again.
            let mut written = written.lock().expect("no panic");
            pipe.write_all(page)?;
            *written += page.len() as u64;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileTypeExt;

    use super::*;
    use crate::protocol::job::{Job, Role};

    #[test]
    fn standard_output_is_not_a_pipe() {
        let (streams, ..) = open(&Job::new(Role::Guest, Vec::new()).streams, None, None).unwrap();
        let [_, theirs, _] = streams.stdio;
        assert!(!File::from(theirs).metadata().unwrap().file_type().is_fifo());
    }
}
