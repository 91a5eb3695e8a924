// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Samples that a processor recorded: the host's, as the guest runs, or those of a file.
//!
//! A sample comes whole from one record, or whole from the tracer.

mod event;
mod fields;
mod filter;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod host;
mod ibs;
mod replay;
mod samplers;

pub(crate) use event::SamplingEvent;
pub(crate) use fields::Fields;
pub(crate) use host::{HostRecords, ProvenSamplers};
pub(crate) use replay::{Replay, Replaying};
pub(crate) use samplers::{EventSpec, HostSampler, HostSamplers};

#[cfg(test)]
mod tests;
