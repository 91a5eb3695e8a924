// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Samples that the tracer finds, by following the guest from a kick.

mod provider;
mod retired;
mod risk;
mod search;

pub(crate) use provider::Traced;
pub(crate) use retired::Retired;
