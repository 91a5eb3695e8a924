// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The ways in which saved state is refused.

/// Why saved state cannot be restored.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StateError {
    /// Another release wrote the state, in a format that this one does not know.
    #[error("the saved PMU state has version {0}, which this release cannot read")]
    UnknownVersion(u32),
    /// The guest was using another model's PMU.
    #[error("the PMU state was saved from model `{saved}`, but this VM has `{offered}`")]
    ModelMismatch {
        /// The PMU that the guest was using.
        saved: String,
        /// The PMU of this VM.
        offered: String,
    },
    /// The guest was offered the feature of this name, and nothing backs it here.
    #[error("the guest would lose the PMU feature `{0}`, which is not available here")]
    LostFeature(String),
    /// The guest was offered more general counters than there are here.
    #[error("the guest has {saved} general counters, but only {offered} are available here")]
    LostCounters {
        /// The counters that the guest knows of.
        saved: u8,
        /// The counters of this VM.
        offered: u8,
    },
    /// The model has no such register, or the register cannot hold the value.
    #[error("the saved PMU state is corrupt: MSR {index:#x} cannot hold {value:#x}")]
    InvalidRegister {
        /// The MSR.
        index: u32,
        /// Its saved value.
        value: u64,
    },
    /// The named part of the state is one that no guest could have brought about.
    #[error("the saved PMU state is corrupt: invalid {0}")]
    Invalid(&'static str),
}
