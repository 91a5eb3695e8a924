// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Serves this machine's files to a guest's virtio-fs driver, which speaks FUSE.
//!
//! The guest gets two file systems. The *tree* is all that the caller can read, and refuses every
//! change. The *folders* are the few that the guest may write to. Both are served in the caller's own
//! process and with its rights, so the guest's kernel is trusted with nothing.

mod attributes;
mod fuse;
mod hidden;
mod nodes;
mod writing;

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use fuse_backend_rs::api::server::Server;
use fuse_backend_rs::transport::{FuseBuf, FuseDevWriter, Reader};
use rustix::fs::{MemfdFlags, memfd_create};

use self::fuse::Files;
pub use self::fuse::Print;
pub use self::hidden::is_hidden;
use self::nodes::Nodes;
use crate::protocol::link::MAX_CALL;

/// One file system.
pub struct Share {
    server: Server<Files>,
    /// The server writes each reply to a descriptor, and needs room to compose it.
    reply: File,
    room: Vec<u8>,
}

impl Share {
    /// All that lies below `root`, for reading.
    pub fn tree(root: &Path) -> Result<Self> {
        Self::new(Files::new(Nodes::tree(root)?, None))
    }

    /// A root that holds `folders` under their numbers, and the files `stdout` and `stderr`, which
    /// lead to `print`.
    pub fn folders(folders: &[PathBuf], print: Print) -> Result<Self> {
        Self::new(Files::new(Nodes::folders(folders)?, Some(print)))
    }

    fn new(files: Files) -> Result<Self> {
        Ok(Self {
            server: Server::new(files),
            reply: memfd_create("reply", MemfdFlags::CLOEXEC)?.into(),
            room: vec![0; MAX_CALL],
        })
    }

    /// Carries out a request. Some have no reply.
    pub fn serve(&mut self, request: &mut [u8]) -> Result<&[u8]> {
        self.reply.rewind()?;
        let reader = Reader::<()>::from_fuse_buffer(FuseBuf::new(request))?;
        let writer = FuseDevWriter::new(self.reply.as_raw_fd(), &mut self.room)?;
        (self
            .server
            .handle_message(reader, writer.into(), None, None))
        .map_err(|error| anyhow!("{error}"))
        .context("the guest sent a bad request for a file")?;
        let reply = &mut self.room[..self.reply.stream_position()? as usize];
        self.reply.read_exact_at(reply, 0)?;
        Ok(reply)
    }
}

/// Lets this process open as many files as it may, since it holds each that the guest has open.
pub fn raise_file_limit() -> io::Result<()> {
    use rustix::process::{Resource, getrlimit, setrlimit};
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}

#[cfg(test)]
mod tests;
