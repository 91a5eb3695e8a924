// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The caller's terminal, and which of the standard streams lead to it.

use std::io::{self, IsTerminal, stderr, stdin, stdout};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Mutex;
use std::{fs, mem};

use rustix::fs::{FileType, fstat};
use rustix::process::getpgrp;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr};

use crate::output;
use crate::protocol::job::{Destination, Input, Streams, Terminal};

/// The terminal's settings, while it is raw.
static COOKED: Mutex<Option<Termios>> = Mutex::new(None);

/// Whether reading or setting the terminal on standard input would leave this process running.
pub fn is_in_foreground() -> bool {
    tcgetpgrp(stdin()).map_or(true, |group| group == getpgrp())
}

/// What the command's streams are to be. With `merged`, its standard output joins its standard error.
pub fn streams(merged: bool) -> Streams {
    let destination = |is_terminal, plain| {
        if is_terminal {
            Destination::Terminal
        } else {
            plain
        }
    };
    let error = destination(stderr().is_terminal(), Destination::Stderr);
    let output = destination(stdout().is_terminal(), Destination::Stdout);
    let outputs = [if merged { error } else { output }, error];
    // In a pipeline, a later program such as a pager may want the keys.
    let input = match stdin().is_terminal() && stdout().is_terminal() && is_in_foreground() {
        true => Input::Terminal,
        false => plain_input(),
    };
    let mut terminal = describe(stdout().as_fd()).or_else(|| describe(stderr().as_fd()));
    if let Some(terminal) = terminal.as_mut().filter(|_| input != Input::Terminal) {
        // Ours stays as it is, and turns newlines into what the screen needs.
        terminal.modes[1] &= !libc::OPOST;
    }
    Streams {
        input,
        outputs,
        terminal,
    }
}

fn plain_input() -> Input {
    use std::os::unix::fs::MetadataExt;
    let null = fs::metadata("/dev/null").map(|null| null.rdev()).ok();
    match fstat(stdin()).map(|stat| (FileType::from_raw_mode(stat.st_mode), stat.st_rdev)) {
        Ok((FileType::CharacterDevice, device)) if Some(device) == null => Input::Null,
        Ok((FileType::Socket, _)) => Input::Socket,
        Ok((FileType::Directory, _)) | Err(_) => Input::Null,
        Ok(_) => Input::Pipe,
    }
}

fn describe(stream: BorrowedFd) -> Option<Terminal> {
    let size = tcgetwinsize(stream).ok()?;
    // SAFETY: The struct holds only numbers, and the call only fills it in.
    let settings = unsafe {
        let mut settings: libc::termios = mem::zeroed();
        (libc::tcgetattr(stream.as_raw_fd(), &mut settings) == 0).then_some(settings)?
    };
    Some(Terminal {
        modes: [
            settings.c_iflag,
            settings.c_oflag,
            settings.c_cflag,
            settings.c_lflag,
        ],
        characters: settings.c_cc,
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// The terminal's rows and columns.
pub fn size() -> Option<(u16, u16)> {
    let size = tcgetwinsize(stdout()).or_else(|_| tcgetwinsize(stderr()));
    size.ok().map(|size| (size.ws_row, size.ws_col))
}

/// Makes the terminal pass every byte as it is, until [`restore`] or the end of the process.
pub fn make_raw() -> io::Result<()> {
    extern "C" fn at_exit() {
        restore();
    }
    let mut settings = tcgetattr(stdin())?;
    *COOKED.lock().expect("no panic") = Some(settings.clone());
    // SAFETY: The function neither unwinds nor exits.
    unsafe { libc::atexit(at_exit) };
    settings.make_raw();
    output::set_raw(stderr().is_terminal());
    Ok(tcsetattr(stdin(), OptionalActions::Now, &settings)?)
}

pub fn restore() {
    if let Some(settings) = COOKED.lock().ok().and_then(|mut cooked| cooked.take()) {
        // It fails only after a hangup.
        let _ = tcsetattr(stdin(), OptionalActions::Now, &settings);
        output::set_raw(false);
    }
}
