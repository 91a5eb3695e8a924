// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Makes a guest's command behave as if it ran in the caller's shell.
//!
//! This is the other end of the [link](crate::protocol::link). It runs in the process that the user
//! started, and gives the guest that user's files, standard input, terminal and signals.

mod forward;
mod outbox;
mod server;
mod stdin;
mod terminal;

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;
use rustix::pipe::fcntl_setpipe_size;

use self::outbox::Outbox;
pub use self::server::KeepSymbols;
use self::server::{Outcome, Server};
pub use self::terminal::streams;
use crate::descriptor::path_for_children;
use crate::exit;
use crate::protocol::job::Job;
use crate::protocol::link::Ends;
use crate::protocol::order::Counts;

pub struct Caller {
    /// The VMM's ends, which it opens by their paths.
    calls: PipeWriter,
    replies: PipeReader,
    bell: PipeReader,
    outcome: Arc<Mutex<Outcome>>,
}

impl Caller {
    /// Starts to serve the guest that will run `job`, for the rest of this process's life.
    pub fn start(job: &Job, keep_symbols: Option<KeepSymbols>) -> Result<Self> {
        let ((our_calls, calls), (replies, our_replies)) = (io::pipe()?, io::pipe()?);
        let (bell, rope) = io::pipe()?;
        for pipe in [calls.as_fd(), replies.as_fd()] {
            // Small pipes only take more turns.
            let _ = fcntl_setpipe_size(pipe, 1 << 20);
        }
        let outcome = Arc::default();
        let outbox = Outbox::new(rope);
        let server = Server::new(job, keep_symbols, outbox, Arc::clone(&outcome))?;
        thread::spawn(|| server.run(our_calls, our_replies));
        Ok(Self {
            calls,
            replies,
            bell,
            outcome,
        })
    }

    pub fn ends(&self) -> Ends {
        Ends {
            calls: path_for_children(&self.calls),
            replies: path_for_children(&self.replies),
            bell: path_for_children(&self.bell),
        }
    }

    /// Gives the terminal back once the machine has stopped, however it `ran`. Returns the command's
    /// counts, if it was counted.
    pub fn finish(self, ran: Result<()>) -> Result<Option<Counts>> {
        terminal::restore();
        let mut outcome = self.outcome.lock().expect("nothing panics under this lock");
        outcome.failure.take().map_or(ran, Err)?;
        Ok(outcome.counts)
    }
}

/// Ends this process by SIGINT if Ctrl-C has ended the command, as only then does a shell stop the
/// script that it is running.
pub fn share_fate(status: u8) {
    if status == exit::signalled(libc::SIGINT) && forward::was_interrupted() {
        forward::die_by(libc::SIGINT);
    }
}
