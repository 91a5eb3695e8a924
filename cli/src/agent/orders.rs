// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Waits for what our VMM types on the serial port, and acts on it. No exit is taken meanwhile.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::mpsc;
use std::thread;

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};

use super::ending;
use super::streams::{Inlets, resize};
use crate::protocol::mailbox::Mailbox;
use crate::protocol::order::{Order, Report};

pub fn open_serial_port() -> Result<File> {
    let mut options = File::options();
    let port = options
        .read(true)
        .custom_flags(libc::O_NOCTTY)
        .open("/dev/ttyS0")?;
    let mut settings = tcgetattr(&port)?;
    settings.local_modes -= LocalModes::ECHO;
    tcsetattr(&port, OptionalActions::Now, &settings)?;
    Ok(port)
}

/// Starts a thread that serves the command with the process group `group`.
pub fn serve(mut port: File, mailbox: Mailbox, inlets: Inlets, group: Pid) -> Result<()> {
    // A terminal whose program does not read would hold up the other orders.
    let (keys, typed) = mpsc::channel::<Vec<u8>>();
    if let Some(mut terminal) = inlets.terminal.as_ref().map(File::try_clone).transpose()? {
        thread::spawn(move || typed.iter().try_for_each(|keys| terminal.write_all(&keys)));
    }
    let obey = move |order| {
        // Each fails only if the command has ended.
        match (order, &inlets.input, &inlets.terminal) {
            (Order::Input(bytes), Some(input), _) => drop(input.send(bytes)),
            (Order::Keys(bytes), ..) => drop(keys.send(bytes)),
            (Order::Resize(rows, columns), _, Some(terminal)) => {
                drop(resize(terminal, rows, columns))
            }
            (Order::Signal(number), ..) => {
                Signal::from_named_raw(number).map(|signal| kill_process_group(group, signal));
            }
            _ => {}
        }
    };
    thread::spawn(move || -> Result<()> {
        // Without it, the thread only runs later.
        let _ = ending::outrank_the_command();
        loop {
            // An empty line is the bell, and the end of file says that the time is up.
            if port.read(&mut [0; 64])? == 0 {
                // A hangup ends the read too, and makes this fail.
                tcgetattr(&port)?;
                ending::begin();
            }
            while let Some(order) = mailbox.report(&Report::Poll)? {
                obey(order);
            }
        }
    });
    Ok(())
}
