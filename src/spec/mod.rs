// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hardware facts: registers, record layouts, CPU models and events.

#![forbid(unsafe_code)]

pub(crate) mod event;
pub(crate) mod x86;
