// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Answers the question "how many events so far?", from one of three sources.
//!
//! `hardware` has the host's counters and `clock` has only time. Both *kick* the vCPU out of the
//! guest with a signal when a counter overflows. `exact` follows every instruction, and so stops
//! the vCPU at the very one.

#![forbid(unsafe_code)]

pub(crate) mod clock;
mod driver;
#[cfg(feature = "tracer")]
pub(crate) mod exact;
pub(crate) mod hardware;
pub(crate) mod kicked;
mod unmeasured;

pub(crate) use driver::{Driver, Unbound};
pub(crate) use kicked::KickDriver;
pub(crate) use unmeasured::EventWarnings;
