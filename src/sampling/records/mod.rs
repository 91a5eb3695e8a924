// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Samples that a processor recorded: the host's, as the guest runs, or those of a file.
//!
//! A sample comes whole from one record, or whole from the tracer.

#[cfg(feature = "host-records")]
mod event;
mod fields;
mod filter;
#[cfg(all(any(test, fuzzing), feature = "host-records", feature = "replay"))]
pub(crate) mod fuzz;
#[cfg(feature = "host-records")]
mod host;
#[cfg(feature = "host-records")]
mod ibs;
#[cfg(feature = "replay")]
mod replay;
#[cfg(feature = "host-records")]
mod samplers;

#[cfg(feature = "host-records")]
pub(crate) use event::SamplingEvent;
pub(crate) use fields::Fields;
#[cfg(feature = "host-records")]
pub(crate) use host::{HostRecords, ProvenSamplers};
#[cfg(feature = "replay")]
pub(crate) use replay::{Replay, Replaying};
#[cfg(feature = "host-records")]
pub(crate) use samplers::{EventSpec, HostSampler, HostSamplers};

#[cfg(test)]
mod tests;
