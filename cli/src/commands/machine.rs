// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The options that `run` and `emulate` have in common.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use super::values::{cpus, parse_memory, parse_timeout};
use crate::assets::Assets;
use crate::image::{Image, MIB, least_memory};
use crate::protocol::timeout::Timeout;

/// What `run` and `emulate` have in common.
#[derive(Debug, Args)]
pub struct MachineArgs {
    /// Give the machine its own copy of a file or folder, at the same path (repeatable)
    #[arg(long, value_name = "PATH")]
    pub copy: Vec<PathBuf>,
    /// Put the files that CMD writes in its working folder into DIR, when it ends
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Number of CPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = cpus())]
    pub cpus: u8,
    /// Memory, such as 512M or 2G [default: room for the files, plus up to 2G]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    pub memory: Option<u64>,
    /// End CMD this long after the machine starts to boot. It may still finish its files
    #[arg(long, value_name = "SECONDS", value_parser = parse_timeout)]
    pub timeout: Option<Duration>,
    /// Add to the kernel's command line (repeatable)
    #[arg(long, value_name = "ARGS")]
    pub append: Vec<String>,
    /// Show the kernel's console on standard error
    #[arg(long)]
    pub console: bool,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub assets: Assets,
}

impl MachineArgs {
    /// An image with perf and the copies, and the path that `--perf` would take inside.
    pub fn image(&self) -> Result<(Image, PathBuf)> {
        let mut image = Image::new(&self.assets)?;
        let perf = image.add_perf(&self.assets.perf()?)?;
        for path in &self.copy {
            image.copy(path)?;
        }
        Ok((image, perf))
    }

    /// The memory of a machine whose initramfs has `image` bytes. The default leaves `spare` bytes.
    pub fn memory_for(&self, image: u64, spare: u64) -> Result<u64> {
        let least = least_memory(image);
        let memory = self.memory.unwrap_or(least + spare);
        ensure!(
            memory >= least,
            "the kernel and {}M of files need --memory {}M or more",
            image / MIB,
            least / MIB
        );
        Ok(memory)
    }

    /// The time limit of a machine with this much memory, which `writes` to the host's files or not.
    pub fn timeout_for(&self, memory: u64, writes: bool) -> Option<Timeout> {
        let files = self.out.is_some().then_some(memory).or(writes.then_some(0));
        self.timeout.map(|limit| Timeout { limit, files })
    }
}
