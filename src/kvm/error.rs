// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Failures of the host and of the configuration. A guest's mistake is never one.

use std::io;
use std::path::PathBuf;

use super::config::Counters;
use crate::device::StateError;
#[cfg(feature = "replay")]
use crate::sampling::perf::file::ReplayError;

/// Why a PMU cannot be built, or cannot go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A system call failed.
    #[error("cannot {action}")]
    #[non_exhaustive]
    Host {
        /// What was being done.
        action: &'static str,
        /// The system's error.
        source: io::Error,
    },
    /// This host's KVM, or this build, cannot support the device.
    #[error("{problem}: {cure}")]
    #[non_exhaustive]
    Unsupported {
        /// What the probe saw.
        problem: &'static str,
        /// What to change.
        cure: &'static str,
    },
    /// This host cannot back the source that was asked for.
    #[error("the {counters} source is not available: {reason}")]
    #[non_exhaustive]
    NoSource {
        /// The source.
        counters: Counters,
        /// Why not.
        reason: String,
    },
    /// [`Config::replay`](super::Config::replay) names a file that cannot be replayed.
    #[cfg(feature = "replay")]
    #[error("cannot replay {}", path.display())]
    #[non_exhaustive]
    Replay {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        source: ReplayError,
    },
    /// The configuration asks for something that this build of the library leaves out.
    #[error("{setting} needs vm-pmu's Cargo feature `{feature}`, which this build lacks")]
    #[non_exhaustive]
    NotBuilt {
        /// What was asked for.
        setting: &'static str,
        /// The Cargo feature that has it.
        feature: &'static str,
    },
    /// The VM hides its registers from the VMM.
    #[error("confidential VMs (SEV, SEV-ES, SEV-SNP, TDX) cannot have a userspace PMU")]
    Confidential,
    /// The guest's CPUID names no vendor that the device knows, or has no room for more leaves.
    #[error("the guest's CPUID {0}")]
    Cpuid(&'static str),
    /// [`VcpuPmu::bind_thread`](super::VcpuPmu::bind_thread) has not been called on this thread.
    #[error("the PMU is not bound to the thread that runs its vCPU")]
    NotBound,
    /// The embedder's debugger asks for what the PMU needs.
    #[error("guest debug cannot be shared: {0}")]
    DebugConflict(&'static str),
    /// Saved state was refused.
    #[error("cannot restore the PMU")]
    State(#[from] StateError),
}

#[cfg(not(feature = "tracer"))]
pub(super) const EXACT_NOT_BUILT: Error = Error::NotBuilt {
    setting: "Counters::Exact",
    feature: "tracer",
};

/// Names the action behind a failed system call.
pub(super) trait Action<T> {
    fn action(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Action<T> for Result<T, E> {
    fn action(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::Host {
            action,
            source: source.into(),
        })
    }
}
