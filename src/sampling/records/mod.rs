// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Samples that a processor recorded: the host's, as the guest runs, or those of a file.
//!
//! A sample comes whole from one record, or whole from the tracer.

mod channel;
mod fields;
mod filter;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod ibs;
mod live;
mod replay;
mod samplers;

pub(crate) use channel::Channel;
pub(crate) use fields::Fields;
pub(crate) use live::{Live, Trust};
pub(crate) use replay::{Replay, Replaying};
pub(crate) use samplers::{Order, Sampler, Samplers};

#[cfg(test)]
mod tests;
