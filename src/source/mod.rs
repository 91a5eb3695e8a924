// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Where counts and samples come from.

mod brake;
pub(crate) mod clock;
mod driver;
pub(crate) mod exact;
mod floor;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(crate) mod hardware;
mod hunt;
mod paced;
pub(crate) mod perf;
pub(crate) mod records;
mod timer;

pub(crate) use driver::{Driver, Stop, Unbound, sample_of};
pub(crate) use paced::{Counting, Paced};
pub(crate) use timer::{Kick, Timer};
