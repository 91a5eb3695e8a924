// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Saving and restoring the device.
//!
//! Snapshots outlive releases, so each released format is a frozen copy of the live structs. A new
//! format is a new file beside `v1.rs`.

mod error;
mod restore;
mod save;
#[cfg(all(test, feature = "serde"))]
mod tests;
pub(super) mod v1;

pub use error::StateError;
pub(crate) use v1::DeviceState;
