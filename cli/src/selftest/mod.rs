// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest test image: its cases, what it is told and what it reports.

pub mod guest;
pub mod required;
pub mod settings;
mod skip;
pub mod tap;
