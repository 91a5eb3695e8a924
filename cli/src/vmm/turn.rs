// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! How a process takes a guest over and hands it on.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use super::snapshot::Snapshot;

/// One process's share of a guest's life.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Turn {
    pub memory: PathBuf,
    /// Empty for the first turn.
    pub snapshot: PathBuf,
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
