// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Answers the question "what was the guest doing at this event?".
//!
//! When a counter wraps it is *due*. A processor then records the instruction at once, or
//! interrupts. Here the [`Sampler`] asks its providers for that instruction, which may take several
//! exits, and hands it to the device. A provider is the tracer, the host's own records, or a file.

#![forbid(unsafe_code)]

#[cfg(any(test, feature = "host-records", feature = "replay"))]
pub(crate) mod perf;
mod provider;
mod rate_limit;
#[cfg(any(feature = "host-records", feature = "replay"))]
pub(crate) mod records;
mod sampler;
#[cfg(test)]
mod tests;
#[cfg(feature = "tracer")]
mod traced;
#[cfg(not(feature = "tracer"))]
mod untraced;

pub(crate) use provider::{Provider, Stop, Stopped};
pub(crate) use rate_limit::RateLimiter;
pub(crate) use sampler::Sampler;
#[cfg(feature = "tracer")]
pub(crate) use traced::{Retired, Traced};
#[cfg(not(feature = "tracer"))]
pub(crate) use untraced::Untraced as Traced;
