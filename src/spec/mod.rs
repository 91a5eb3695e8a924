// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hardware facts: registers, record layouts, CPU models and events.

#![forbid(unsafe_code)]

pub(crate) mod amd;
pub(crate) mod caches;
pub(crate) mod classify;
pub(crate) mod constraints;
pub(crate) mod event;
pub(crate) mod generation;
pub(crate) mod ibs;
pub(crate) mod identity;
pub(crate) mod intel;
pub(crate) mod lbr;
pub(crate) mod models;
pub(crate) mod pebs;
#[cfg(test)]
mod perfmon;
pub(crate) mod x86;
