// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A vCPU's saved PMU.

use crate::device::DeviceState;

/// Everything that [`VcpuPmu::restore`](super::VcpuPmu::restore) needs.
///
/// It names no source, so it restores onto any that backs the same features. With the `serde`
/// feature it can be stored in any format, and every later release reads it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct VcpuState {
    pub(super) device: DeviceState,
}

#[cfg(all(test, feature = "serde"))]
mod tests;
