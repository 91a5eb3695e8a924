// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Answers the calls that come over the link.

use std::io::{self, PipeReader, PipeWriter};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail, ensure};

use super::forward;
use super::outbox::Outbox;
use super::stdin::Stdin;
use crate::protocol::job::{Input, Job};
use crate::protocol::link::{self, Target};
use crate::protocol::order::{Counts, Order, Report};
use crate::protocol::{Receiver, Sink};
use crate::share::{self, Print, Share};

/// Far more than `/proc/kallsyms` holds.
const MAX_SYMBOLS: usize = 256 << 20;

/// Takes the text of the guest's `/proc/kallsyms`.
pub type KeepSymbols = Box<dyn FnOnce(&[u8]) + Send>;

/// What the server leaves for the end of the run.
#[derive(Default)]
pub struct Outcome {
    /// Why it has ended the machine.
    pub failure: Option<anyhow::Error>,
    pub counts: Option<Counts>,
}

pub struct Server {
    /// In the order of [`Target::SHARES`].
    shares: Vec<Share>,
    symbols: Option<(Vec<u8>, KeepSymbols)>,
    input: Input,
    stdin: Option<Stdin>,
    started: bool,
    outbox: Arc<Outbox>,
    outcome: Arc<Mutex<Outcome>>,
}

/// Writes to our streams. The command gets their errors, but a reader that has gone ends the run.
fn printer(outcome: Arc<Mutex<Outcome>>) -> Result<Print> {
    let receiver = Mutex::new(Receiver::standard(None, None)?);
    Ok(Box::new(move |stream, bytes| {
        let sent = receiver
            .lock()
            .expect("one thread serves")
            .send(stream, bytes);
        sent.map_err(|error| {
            error.downcast().unwrap_or_else(|error| {
                outcome.lock().expect("no panic").failure = Some(error);
                io::ErrorKind::BrokenPipe.into()
            })
        })
    }))
}

impl Server {
    pub fn new(
        job: &Job,
        keep_symbols: Option<KeepSymbols>,
        outbox: Arc<Outbox>,
        outcome: Arc<Mutex<Outcome>>,
    ) -> Result<Self> {
        let mut shares = Vec::new();
        if let Some(view) = &job.view {
            share::raise_file_limit()?;
            let folders = Vec::from_iter(view.writable.iter().map(PathBuf::from));
            shares.push(Share::tree(Path::new("/"))?);
            shares.push(Share::folders(&folders, printer(outcome.clone())?)?);
        }
        Ok(Self {
            shares,
            symbols: keep_symbols.map(|keep| (Vec::new(), keep)),
            input: job.streams.input,
            stdin: None,
            started: false,
            outbox,
            outcome,
        })
    }

    pub fn run(mut self, mut calls: PipeReader, mut replies: PipeWriter) {
        // The link closes once the machine has stopped.
        while let Ok((target, mut request)) = link::take_call(&mut calls) {
            let reply = self.answer(target, &mut request);
            let mut outcome = self.outcome.lock().expect("no panic");
            let reply = reply.map_err(|error| outcome.failure = Some(error)).ok();
            let reply = reply.filter(|_| outcome.failure.is_none());
            drop(outcome);
            let _ = link::reply(&mut replies, reply.as_deref());
        }
    }

    fn answer(&mut self, target: Target, request: &mut [u8]) -> Result<Vec<u8>> {
        match (target, self.shares.get_mut(target as usize)) {
            (Target::Caller, _) => {
                let report =
                    postcard::from_bytes(request).context("the guest sent a bad report")?;
                Ok(postcard::to_stdvec(&self.take(report)?)?)
            }
            (_, Some(share)) => share.serve(request).map(<[u8]>::to_vec),
            (_, None) => bail!("an isolated guest asked for a file"),
        }
    }

    fn take(&mut self, report: Report) -> Result<Option<Order>> {
        match report {
            Report::Poll => return Ok(self.outbox.take()),
            Report::Symbols(text) => {
                if let Some((symbols, _)) = &mut self.symbols {
                    symbols.extend(text);
                    ensure!(
                        symbols.len() <= MAX_SYMBOLS,
                        "the guest has too many symbols"
                    );
                }
            }
            Report::Starting if self.started => {}
            Report::Starting => {
                self.start()?;
                return Ok(Some(Order::Time(UNIX_EPOCH.elapsed()?)));
            }
            Report::WantInput(len) => self.stdin.iter().for_each(|stdin| stdin.want(len)),
            Report::Ended { read, counts } => {
                self.outcome.lock().expect("no panic").counts = counts;
                self.stdin
                    .take()
                    .into_iter()
                    .for_each(|stdin| stdin.settle(read));
            }
        }
        Ok(None)
    }

    /// Until now, a signal or Ctrl-C has ended this process as usual.
    fn start(&mut self) -> Result<()> {
        self.started = true;
        if let Some((symbols, keep)) = self.symbols.take().filter(|(text, _)| !text.is_empty()) {
            keep(&symbols);
        }
        forward::signals(self.outbox.clone()).context("cannot catch signals")?;
        match self.input {
            Input::Null => {}
            Input::Terminal => {
                forward::keys(self.outbox.clone()).context("cannot use the terminal")?
            }
            Input::Pipe | Input::Socket => self.stdin = Some(Stdin::start(self.outbox.clone())?),
        }
        Ok(())
    }
}
