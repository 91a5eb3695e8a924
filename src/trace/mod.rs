// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Observes the guest's execution: which instruction, which address, which branches.
//!
//! The tracer never sets the trap flag, so none can leak into a signal frame, a PUSHF or R11. It
//! works out where the vCPU will go next, puts a hardware breakpoint there, and believes the
//! prediction only once the vCPU arrives.

#![forbid(unsafe_code)]

mod breakpoints;
mod fingerprint;
mod forecast;
mod interpret;
mod predict;
mod returns;
mod route;
mod step;
#[cfg(test)]
mod tests;
mod tracer;
mod watch;

#[cfg(feature = "translator")]
pub(crate) use interpret::alu;
#[cfg(any(test, fuzzing))]
pub(crate) use interpret::fuzz;
pub(crate) use interpret::{Executor, Served, Server, after_wrmsr};
pub(crate) use predict::{decode, straight_line};
pub(crate) use step::{Step, Touch};
pub(crate) use tracer::{Plan, Resumed, Stuck, TRACE_TIMEOUT, Tracer};
pub(crate) use watch::Watch;
