// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The entry points of the targets in `fuzz/`. They exist only in tests and under `--cfg fuzzing`.
//!
//! Each takes any bytes, and panics if an invariant breaks. It returns how often it reached what it
//! is meant to test, so that a seeded run can tell that it is not idle. A driver that
//! needs a module's private items stands beside that module.

mod paging;
#[cfg(feature = "tracer")]
mod tracer;

pub use self::paging::paging;
#[cfg(feature = "tracer")]
pub use self::tracer::tracer;
pub use crate::device::fuzz::msrs;
#[cfg(feature = "serde")]
pub use crate::kvm::fuzz::restore;
pub use crate::kvm::fuzz::{exits, rdpmc};
#[cfg(all(feature = "host-records", feature = "replay"))]
pub use crate::sampling::records::fuzz::{recording, ring};
#[cfg(feature = "tracer")]
pub use crate::trace::fuzz::{bursts, interpreter};

#[cfg(feature = "translator")]
pub use crate::translate::fuzz::translator;

#[cfg(test)]
mod tests {
    use std::panic::{RefUnwindSafe, catch_unwind};

    use super::*;

    /// Runs `target` on `inputs` strings of `len` random bytes, and adds up its results.
    fn seeded(inputs: u64, len: usize, target: impl Fn(&[u8]) -> u64 + RefUnwindSafe) -> u64 {
        let run = |seed| {
            let mut data = vec![0; len];
            fastrand::Rng::with_seed(seed).fill(&mut data);
            catch_unwind(|| target(&data)).unwrap_or_else(|_| panic!("seed {seed} failed"))
        };
        (0..inputs).map(run).sum()
    }

    #[test]
    fn a_guest_cannot_upset_the_device_or_tell_that_it_migrates() {
        let samples = seeded(150, 12_000, msrs);
        assert!(samples > 1000, "{samples} samples");
    }

    #[test]
    fn no_exit_disturbs_the_guest_or_a_debugger() {
        let served = seeded(200, 1500, exits);
        assert!(served > 5000, "{served} exits");
    }

    #[test]
    fn only_a_permitted_rdpmc_is_completed() {
        let found = seeded(500, 400, rdpmc);
        assert!(found > 500, "{found} found");
    }

    #[test]
    fn the_page_walker_agrees_with_the_manual() {
        let translated = seeded(300, 2000, paging);
        assert!(translated > 1000, "{translated} translated");
    }

    #[cfg(feature = "tracer")]
    #[test]
    fn the_interpreter_forecasts_only_what_may_run() {
        let steps = seeded(500, 1000, interpreter);
        assert!(steps > 10_000, "{steps} steps");
    }

    #[cfg(feature = "tracer")]
    #[test]
    fn a_burst_does_what_the_interpreter_forecasts() {
        let steps = seeded(300, 8000, bursts);
        assert!(steps > 30_000, "{steps} steps");
    }

    #[cfg(feature = "translator")]
    #[test]
    fn a_copy_does_and_counts_what_its_program_does_wherever_it_stops() {
        let compared = seeded(300, 1500, translator);
        assert!(compared > 30_000, "{compared} instructions");
    }

    #[cfg(feature = "tracer")]
    #[test]
    fn a_trace_neither_writes_to_the_guest_nor_holds_it_up() {
        let samples = seeded(500, 1500, tracer);
        assert!(samples > 500, "{samples} samples");
    }

    #[cfg(all(feature = "host-records", feature = "replay"))]
    #[test]
    fn no_record_gives_the_guest_an_address_that_is_not_its_own() {
        let samples = seeded(1000, 1000, recording);
        assert!(samples > 200, "{samples} samples");
    }

    #[cfg(all(feature = "host-records", feature = "replay"))]
    #[test]
    fn a_ring_gives_each_whole_record_once() {
        let records = seeded(500, 1000, ring);
        assert!(records > 300, "{records} records");
    }

    #[cfg(feature = "serde")]
    #[test]
    fn damaged_state_is_refused_or_harmless() {
        let binary = seeded(300, 2000, |data| {
            restore(data, postcard::to_stdvec, |bytes| {
                postcard::from_bytes(bytes)
            })
        });
        let json = seeded(300, 2000, |data| {
            restore(data, serde_json::to_vec, |bytes| {
                serde_json::from_slice(bytes)
            })
        });
        assert!(binary > 100 && json > 100, "{binary} and {json} restored");
    }
}
