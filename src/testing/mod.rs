// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What tests and fuzzers use in place of a guest and a host.

pub mod fuzz;
pub(crate) mod identities;
pub(crate) mod input;
pub(crate) mod machine;
pub(crate) mod perf_data;
pub(crate) mod source;
pub(crate) mod spy;
#[cfg(test)]
pub(crate) mod stand_in;
#[cfg(test)]
pub(crate) mod tracee;
pub(crate) mod vcpu;
