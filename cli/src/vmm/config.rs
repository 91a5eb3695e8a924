// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a VMM's process is told.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::baseline::Baseline;
use super::pmu::PmuOptions;
use super::turn::Turn;
use crate::protocol::link::Ends;
use crate::protocol::timeout::Timeout;

/// Everything that defines a guest.
#[derive(Debug, Serialize, Deserialize)]
pub struct Config {
    /// An uncompressed vmlinux.
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub kernel_args: String,
    pub cpus: u8,
    /// The size of RAM, in bytes.
    pub memory: u64,
    pub timeout: Option<Timeout>,
    /// Whether to show the console as it arrives.
    pub console: bool,
    /// Whether to confine the vCPU threads.
    pub seccomp: bool,
    /// Whether the guest gets the same instruction set and caches on every host.
    pub repeatable: bool,
    pub link: Option<Ends>,
    /// Whether the link serves file systems.
    pub shares: bool,
    pub pmu: PmuOptions,
    pub baseline: Option<Baseline>,
    /// How long each vCPU keeps a PMU before its state moves to a new one.
    pub migrate_every: Option<Duration>,
    /// How long each process keeps the guest.
    pub respawn_every: Option<Duration>,
    /// Set in each of those processes.
    pub turn: Option<Turn>,
}
