// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The host's `perf_event` interface.

mod data_source;
mod event;
pub(crate) mod file;
pub(crate) mod record;
mod ring;
#[cfg(any(test, fuzzing))]
pub(crate) mod writer;

pub(crate) use event::PerfEvent;
pub(crate) use ring::RingBuffer;
