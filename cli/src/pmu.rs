// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The options that configure the PMU.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The PMU's options. They reach the VMM as JSON when it runs in the emulated host.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
pub struct PmuOptions {}

impl PmuOptions {
    /// The input files that the options name. Each is copied into the emulated host, and its path
    /// here is replaced with the copy's.
    pub fn files_mut(&mut self) -> Vec<&mut PathBuf> {
        Vec::new()
    }
}

/// The totals that `--stats` writes.
pub type Stats = serde_json::Map<String, serde_json::Value>;
