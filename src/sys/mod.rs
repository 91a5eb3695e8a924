// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Every system call but KVM's.

mod clock;
mod cpu;
mod mapping;
#[cfg(feature = "translator")]
mod pages;
mod perf_event;
pub(crate) mod record;
mod ring;
mod timer;

pub(crate) use clock::thread_time;
pub(crate) use cpu::{cpuid, is_hybrid};
#[cfg(feature = "translator")]
pub(crate) use pages::{discard, keep_pages_small};
pub(crate) use perf_event::PerfEvent;
pub(crate) use ring::{Log, RingBuffer};
pub(crate) use timer::{Kick, Timer};
