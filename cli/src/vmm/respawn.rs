// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hands a guest from each process to a new one, for `--respawn-every`.
//!
//! The first process only keeps the guest's memory and snapshot, in two files, and relays messages.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use super::Config;
use super::snapshot::Snapshot;
use crate::channel::{Decoder, MAX_PAYLOAD, Sink};
use crate::exit;

/// One process's share of a guest's life.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Turn {
    memory: PathBuf,
    /// Empty for the first turn.
    snapshot: PathBuf,
    /// The time that the earlier turns took.
    pub earlier: Duration,
    /// The bytes of files that they sent.
    pub file_bytes: u64,
}

impl Turn {
    /// Ties this process to the first. Returns the guest's memory, and its state unless it has yet
    /// to boot.
    pub fn begin(&self) -> Result<(File, Option<Snapshot>)> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let memory = File::options().read(true).write(true).open(&self.memory)?;
        let json = fs::read(&self.snapshot)?;
        let snapshot = (!json.is_empty()).then(|| serde_json::from_slice(&json));
        Ok((memory, snapshot.transpose()?))
    }

    pub fn end(&self, snapshot: &Snapshot) -> Result<()> {
        Ok(fs::write(&self.snapshot, serde_json::to_vec(snapshot)?)?)
    }
}

/// Runs turns until the guest has ended.
pub fn take_turns(mut config: Config, sink: &mut dyn Sink) -> Result<()> {
    let memory = memfd_create("memory", MemfdFlags::CLOEXEC)?;
    let snapshot = memfd_create("snapshot", MemfdFlags::CLOEXEC)?;
    let path = |fd| PathBuf::from(format!("/proc/{}/fd/{fd}", process::id()));
    let (started, mut decoder) = (Instant::now(), Decoder::new(sink));
    let mut buffer = vec![0; MAX_PAYLOAD];
    loop {
        config.turn = Some(Turn {
            memory: path(memory.as_raw_fd()),
            snapshot: path(snapshot.as_raw_fd()),
            earlier: started.elapsed(),
            file_bytes: decoder.file_bytes(),
        });
        let mut child = Command::new("/proc/self/exe")
            .args(["boot", &serde_json::to_string(&config)?])
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start the guest's next process")?;
        let mut messages = child.stdout.take().expect("it is piped");
        while let len @ 1.. = messages.read(&mut buffer)? {
            decoder.feed(&buffer[..len])?;
        }
        let status = child.wait()?;
        let code = status.code();
        let code = code.with_context(|| format!("the VMM ended with {status}"))?;
        if code != 0 || decoder.exited() {
            return exit::relayed(code as u8);
        }
    }
}
