// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The request for a sample.

use super::branch::BranchFilter;

/// What the guest wants to know about an overflow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Request {
    /// The eventing instruction, for a PEBS record or an IBS sample. Otherwise the guest only
    /// learns where the interrupt lands.
    pub(crate) precise: bool,
    pub(crate) memory: bool,
    pub(crate) registers: bool,
    pub(crate) xmm: bool,
    /// The preceding branches, in the record or in the branch registers.
    pub(crate) branches: Option<BranchFilter>,
}
