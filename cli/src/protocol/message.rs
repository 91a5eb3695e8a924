// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A message is a [`Header`] and a payload.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};

/// The largest payload of one message.
pub const MAX_PAYLOAD: usize = 256 << 10;

/// What a message carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Some of the command's standard output.
    Stdout,
    /// Some of the command's standard error.
    Stderr,
    /// Some of a tar archive of the working folder.
    Files,
    /// The exit status, in one byte. It is an agent's last message.
    Exit,
    /// The VMM's totals, in JSON.
    Stats,
    /// Some of what the command has written to its terminal.
    Terminal,
    /// A report, which the VMM takes to the link. The reply replaces it in the mailbox.
    Report,
}

/// The kind and length of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub len: usize,
}

impl Header {
    pub const SIZE: usize = size_of::<u32>();

    /// Packs the kind into the top byte and the length below it.
    pub fn encode(self) -> u32 {
        assert!(self.len <= MAX_PAYLOAD);
        (self.kind as u32) << 24 | self.len as u32
    }

    /// Checks and unpacks a header that a machine sent.
    pub fn decode(word: u32) -> Result<Self> {
        use Kind::*;
        let kind = [Stdout, Stderr, Files, Exit, Stats, Terminal, Report]
            .into_iter()
            .find(|&kind| kind as u32 == word >> 24)
            .context("the machine sent a message of an unknown kind")?;
        let len = (word & 0xff_ffff) as usize;
        ensure!(len <= MAX_PAYLOAD, "the machine sent an overlong message");
        Ok(Self { kind, len })
    }
}

/// Takes messages.
pub trait Sink: Send {
    /// Delivers a payload of at most [`MAX_PAYLOAD`] bytes.
    fn send(&mut self, kind: Kind, payload: &[u8]) -> Result<()>;
}

/// Writes messages to a byte stream.
pub struct Encoder<W>(pub W);

impl<W: Write + Send> Sink for Encoder<W> {
    fn send(&mut self, kind: Kind, payload: &[u8]) -> Result<()> {
        let len = payload.len();
        let header = Header { kind, len }.encode().to_le_bytes();
        Ok(self.0.write_all(&[&header, payload].concat())?)
    }
}

/// Turns an [`Encoder`]'s byte stream back into messages.
pub struct Decoder<'a> {
    sink: &'a mut dyn Sink,
    pending: Vec<u8>,
    exited: bool,
    file_bytes: u64,
}

impl<'a> Decoder<'a> {
    pub fn new(sink: &'a mut dyn Sink) -> Self {
        Self {
            sink,
            pending: Vec::new(),
            exited: false,
            file_bytes: 0,
        }
    }

    /// Takes the next bytes of the stream, however they are cut.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<()> {
        self.pending.extend_from_slice(bytes);
        let mut rest = self.pending.as_slice();
        while let Some((word, body)) = rest.split_first_chunk::<{ Header::SIZE }>() {
            let header = Header::decode(u32::from_le_bytes(*word))?;
            let Some((payload, after)) = body.split_at_checked(header.len) else {
                break;
            };
            self.sink.send(header.kind, payload)?;
            self.exited |= header.kind == Kind::Exit;
            if header.kind == Kind::Files {
                self.file_bytes += header.len as u64;
            }
            rest = after;
        }
        self.pending.drain(..self.pending.len() - rest.len());
        Ok(())
    }

    /// How many bytes of files have passed.
    pub fn file_bytes(&self) -> u64 {
        self.file_bytes
    }

    /// Whether the exit status has passed.
    pub fn exited(&self) -> bool {
        self.exited
    }
}

/// Sends whatever is written to it as messages of one kind.
pub struct Stream<'a>(pub &'a mut dyn Sink, pub Kind);

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let payload = &bytes[..bytes.len().min(MAX_PAYLOAD)];
        self.0.send(self.1, payload).map_err(io::Error::other)?;
        Ok(payload.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
