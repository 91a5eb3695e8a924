// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The user's end of the channel.

use std::fs::{self, File};
use std::io::{self, BufReader, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Kind, Sink, files};
use crate::exit::{CannotWrite, OutputClosed};

/// Delivers a machine's messages to our standard streams, `--out` and `--stats`.
pub struct Receiver {
    /// The `--out` folder, and the archive for it so far.
    out: Option<(PathBuf, File)>,
    stats: Option<File>,
    status: Option<u8>,
}

impl Receiver {
    /// Creates the destinations, so that a bad one is refused before anything boots.
    pub fn standard(out: Option<&Path>, stats: Option<&Path>) -> Result<Self> {
        let cannot_write = |path: &Path| format!("cannot write to {}", path.display());
        let out = out.map(|dir| {
            fs::create_dir_all(dir)
                .and_then(|()| Ok((dir.to_owned(), tempfile::tempfile_in(dir)?)))
                .with_context(|| cannot_write(dir))
        });
        let out = out.transpose()?;
        let stats = stats.map(|path| File::create(path).with_context(|| cannot_write(path)));
        Ok(Self {
            out,
            stats: stats.transpose()?,
            status: None,
        })
    }

    /// Unpacks the files and returns the command's exit status.
    pub fn finish(self) -> Result<u8> {
        let status = self.status.context("the machine sent no exit status")?;
        if let Some((dir, mut archive)) = self.out {
            archive.rewind()?;
            files::unpack(BufReader::new(archive), &dir)?;
        }
        Ok(status)
    }
}

impl Sink for Receiver {
    fn send(&mut self, kind: Kind, payload: &[u8]) -> Result<()> {
        match (kind, &mut self.out, &mut self.stats) {
            (Kind::Stdout, ..) => print(io::stdout(), payload)?,
            (Kind::Stderr, ..) => print(io::stderr(), payload)?,
            (Kind::Exit, ..) => self.status = payload.first().copied(),
            (Kind::Files, Some((dir, archive)), _) => archive
                .write_all(payload)
                .with_context(|| CannotWrite(dir.display().to_string()))?,
            (Kind::Stats, _, Some(file)) => {
                file.write_all(payload)
                    .context(CannotWrite("--stats".into()))?;
            }
            (Kind::Files | Kind::Stats, ..) => {}
        }
        Ok(())
    }
}

fn print(mut stream: impl Write, bytes: &[u8]) -> Result<()> {
    match stream.write_all(bytes).and_then(|()| stream.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(OutputClosed.into()),
        result => result.context(CannotWrite("our standard streams".into())),
    }
}
