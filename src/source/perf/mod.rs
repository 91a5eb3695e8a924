// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The host's `perf_event` interface.

mod event;

pub(crate) use event::PerfEvent;
