// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The instructions by which a guest reaches its PMU.

/// An instruction that makes the vCPU exit, with ECX and the value that it writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PmuAccess {
    Rdmsr(u32),
    Wrmsr(u32, u64),
    Rdpmc(u32),
}
