// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The user's end of the channel.

use std::fs::{self, File};
use std::io::{self, BufReader, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::hint::Hints;
use super::message::{Kind, Sink};
use super::unpack::unpack;
use crate::exit::{self, CannotWrite, OutputClosed, TimedOut};
use crate::output::{self, Output};

const NO_STATUS: &str = "the machine sent no exit status";

/// Delivers a machine's messages to our standard streams, `--out` and `--stats`.
pub struct Receiver {
    /// The `--out` folder, and the archive for it so far.
    out: Option<(PathBuf, File)>,
    stats: Option<File>,
    status: Option<u8>,
    hints: Hints,
}

impl Receiver {
    /// Creates the destinations, so that a bad one is refused before anything boots.
    pub fn standard(out: Option<&Path>, stats: Option<&Path>) -> Result<Self> {
        let out = out.map(|dir| {
            fs::create_dir_all(dir)
                .and_then(|()| Ok((dir.to_owned(), tempfile::tempfile_in(dir)?)))
                .with_context(|| format!("cannot write to {}", dir.display()))
        });
        Ok(Self {
            out: out.transpose()?,
            stats: stats.map(output::create).transpose()?,
            status: None,
            hints: Hints::default(),
        })
    }

    /// Unpacks the files that have arrived, however the machine `ran`. Returns the command's exit
    /// status, if all went well.
    pub fn finish(self, ran: Result<()>) -> Result<u8> {
        let Some((dir, archive)) = self.out else {
            return ran.and(self.status.context(NO_STATUS));
        };
        // The status follows the files.
        let complete = self.status.is_some();
        let troubles = unpack(BufReader::new(archive), complete, &dir);
        troubles.named.iter().for_each(output::say);
        if troubles.count > troubles.named.len() {
            output::say(format!(
                "and {} more",
                troubles.count - troubles.named.len()
            ));
        }
        if !complete && ran.as_ref().is_err_and(exit::is_timeout) {
            output::say("the machine did not answer in time, so --out may lack files");
        }
        ran?;
        if let Some(limit) = output::dropped_after() {
            bail!(TimedOut(limit));
        }
        let status = self.status.context(NO_STATUS)?;
        if troubles.count > 0 {
            bail!("the command's status was {status}, but not all of its files are in their place");
        }
        Ok(status)
    }
}

impl Sink for Receiver {
    fn send(&mut self, kind: Kind, payload: &[u8]) -> Result<()> {
        match (kind, &mut self.out, &mut self.stats) {
            (Kind::Stdout, ..) => print(Output::Stdout, payload)?,
            (Kind::Stderr | Kind::Terminal, ..) => {
                let stream = match kind {
                    Kind::Terminal if io::stdout().is_terminal() => Output::Stdout,
                    _ => Output::Stderr,
                };
                print(stream, payload)?;
                self.hints.after(payload).into_iter().for_each(output::say);
            }
            (Kind::Exit, ..) => self.status = payload.first().copied(),
            (Kind::Files, Some((dir, archive)), _) => archive
                .write_all(payload)
                .with_context(|| CannotWrite(dir.display().to_string()))?,
            (Kind::Stats, _, Some(file)) => {
                file.write_all(payload)
                    .context(CannotWrite("--stats".into()))?;
            }
            (Kind::Files | Kind::Stats | Kind::Report, ..) => {}
        }
        Ok(())
    }
}

fn print(mut stream: Output, bytes: &[u8]) -> Result<()> {
    match stream.write_all(bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(OutputClosed.into()),
        result => result.context(CannotWrite("our standard streams".into())),
    }
}
