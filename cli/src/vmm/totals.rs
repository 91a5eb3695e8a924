// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The totals of a guest's life.

use serde::{Deserialize, Serialize};

/// What `--stats` writes.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    #[serde(flatten)]
    pub pmu: vm_pmu::Stats,
    /// The times that a vCPU's PMU was replaced within a process.
    pub migrations: u64,
    /// The times that the guest moved to a new process.
    pub respawns: u64,
}
