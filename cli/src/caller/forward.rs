// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Passes signals and keys on to the command.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{process, thread};

use libc::{SIGINT, SIGWINCH, c_int};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use super::outbox::Outbox;
use super::terminal;
use crate::protocol::order::Order;
use crate::protocol::timeout::TIME_TO_END;
use crate::{exit, signals};

const CTRL_C: u8 = 3;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Whether SIGINT or Ctrl-C has been passed on.
pub fn was_interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

pub fn die_by(signal: c_int) -> ! {
    terminal::restore();
    let _ = emulate_default_handler(signal);
    process::exit(exit::signalled(signal).into())
}

/// Posts an order that stands for `signal`. If the guest does not take it, the signal is ours.
fn insist(outbox: &Outbox, order: Order, signal: c_int) {
    INTERRUPTED.fetch_or(signal == SIGINT, Ordering::Relaxed);
    if !outbox.post(order, TIME_TO_END) {
        die_by(signal);
    }
}

/// Starts a thread that passes on signals, and the terminal's size.
pub fn signals(outbox: Arc<Outbox>) -> io::Result<()> {
    let mut signals = Signals::new(signals::passed_on().chain([SIGWINCH]))?;
    thread::spawn(move || {
        for signal in &mut signals {
            match (signal, terminal::size()) {
                (SIGWINCH, Some((rows, columns))) => {
                    outbox.post(Order::Resize(rows, columns), TIME_TO_END);
                }
                (SIGWINCH, None) => {}
                _ => insist(&outbox, Order::Signal(signal), signal),
            }
        }
    });
    Ok(())
}

/// Starts a thread that passes on each key as it is typed. The guest's own terminal edits lines,
/// echoes, and makes a signal of Ctrl-C.
pub fn keys(outbox: Arc<Outbox>) -> io::Result<()> {
    terminal::make_raw()?;
    thread::spawn(move || {
        let mut keys = [0; 4096];
        while let Ok(len @ 1..) = io::stdin().read(&mut keys) {
            let order = Order::Keys(keys[..len].to_vec());
            match keys[..len].contains(&CTRL_C) {
                true => insist(&outbox, order, SIGINT),
                // A hung guest must not keep a later Ctrl-C from being read.
                false => drop(outbox.post(order, Duration::from_millis(100))),
            }
        }
    });
    Ok(())
}
