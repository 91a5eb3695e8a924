// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The link from the VMM to the process that the user started, which may be outside the emulated host.
//!
//! The VMM makes one call at a time and waits for its reply, so none is under way when a guest is
//! saved. The other end never speaks first. It rings a bell instead, and the agent then calls it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::exit::OutputClosed;

/// The largest call or reply: a mebibyte of a file, and FUSE's headers.
pub const MAX_CALL: usize = (1 << 20) + 4096;
/// In place of a reply's length, it says that the other end has given up and will say why.
const GIVEN_UP: u32 = u32::MAX;

/// Whom a call is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The file system that can only be read.
    Tree,
    /// The one that can be written.
    Folders,
    /// Whoever takes the agent's [reports](super::order::Report).
    Caller,
}

impl Target {
    /// The file systems, with the tags by which the guest mounts them.
    pub const SHARES: [(Self, &str); 2] = [(Self::Tree, "tree"), (Self::Folders, "folders")];
}

/// Where the VMM finds its end: at three pipes, or at the emulated host's ports.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ends {
    pub calls: PathBuf,
    pub replies: PathBuf,
    pub bell: PathBuf,
}

/// The VMM's end.
pub struct Link {
    calls: File,
    replies: File,
}

impl Link {
    /// Returns the link and its bell.
    pub fn open(ends: &Ends) -> io::Result<(Self, File)> {
        let both_ways = ends.calls == ends.replies;
        let calls = File::options()
            .read(both_ways)
            .write(true)
            .open(&ends.calls)?;
        // A port can be opened only once.
        let replies = match both_ways {
            true => calls.try_clone()?,
            false => File::open(&ends.replies)?,
        };
        Ok((Self { calls, replies }, File::open(&ends.bell)?))
    }

    /// Sends at most [`MAX_CALL`] bytes, and returns the reply.
    pub fn call(&mut self, target: Target, request: &[u8]) -> Result<Vec<u8>> {
        write_frame(&mut self.calls, (target as u32) << 24, request)?;
        match read_word(&mut self.replies)? {
            GIVEN_UP => bail!(OutputClosed),
            len => read_body(&mut self.replies, len),
        }
    }
}

/// Reads the next call at the other end.
pub fn take_call(calls: &mut impl Read) -> Result<(Target, Vec<u8>)> {
    let word = read_word(calls)?;
    let target = [Target::Tree, Target::Folders, Target::Caller].get(word as usize >> 24);
    let target = target.context("the VMM made a call of an unknown kind")?;
    Ok((*target, read_body(calls, word & 0xff_ffff)?))
}

/// Answers it, or with `None` ends the VMM.
pub fn reply(replies: &mut impl Write, reply: Option<&[u8]>) -> io::Result<()> {
    match reply {
        Some(reply) => write_frame(replies, 0, reply),
        None => replies.write_all(&GIVEN_UP.to_le_bytes()),
    }
}

fn write_frame(out: &mut impl Write, top: u32, body: &[u8]) -> io::Result<()> {
    out.write_all(&[&(top | body.len() as u32).to_le_bytes(), body].concat())
}

fn read_word(from: &mut impl Read) -> io::Result<u32> {
    let mut word = [0; 4];
    from.read_exact(&mut word)?;
    Ok(u32::from_le_bytes(word))
}

fn read_body(from: &mut impl Read, len: u32) -> Result<Vec<u8>> {
    ensure!(len as usize <= MAX_CALL, "a call or its reply is overlong");
    let mut body = vec![0; len as usize];
    from.read_exact(&mut body)?;
    Ok(body)
}
