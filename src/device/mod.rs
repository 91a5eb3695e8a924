// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The PMU as the guest sees it: a state machine with no system calls.

#![forbid(unsafe_code)]

mod features;
mod source;

pub(crate) use features::Backing;
pub use features::{Feature, Features, UnknownName};
pub(crate) use source::{Program, Source, Topdown};
