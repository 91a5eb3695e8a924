// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Names the events that a guest counts and a source does not measure.
//!
//! Linux refuses an event only if CPUID or a faulting MSR tells it to. Any other opens, so the log
//! is the only place to say that its count means nothing.

use crate::spec::classify::EventName;
use crate::spec::event::{Event, EventKind};
use crate::spec::generation::Generation;
use crate::warnings::Warnings;

/// A VM's warnings, for events in the encoding of its model.
#[derive(Clone, Debug)]
pub(crate) struct EventWarnings {
    pub(super) log: Warnings,
    generation: &'static Generation,
}

impl EventWarnings {
    pub(crate) fn new(log: Warnings, generation: &'static Generation) -> Self {
        Self { log, generation }
    }

    #[cfg(test)]
    pub(super) fn of(model: crate::spec::models::Model) -> Self {
        Self::new(Warnings::default(), model.identity().generation())
    }

    pub(super) fn name_of(&self, event: Event) -> EventName {
        self.generation.name_of(event)
    }

    /// Says once for each event that it `does` something that its reader has to know.
    #[track_caller]
    pub(super) fn once(&self, event: Event, does: impl std::fmt::Display) {
        let name = self.name_of(event);
        self.log.once_for(name.raw.0, format_args!("{name} {does}"));
    }

    /// `source` gives `event` no counts.
    pub(super) fn reads_zero(&self, event: Event, source: &str) {
        let cure = match event.kind {
            EventKind::Branches(_) => {
                "Config::counters = exact would count it in user space; for branch stacks, use \
                 perf record -e cycles:u -b, or for the kernel's, perf record -e cycles:k -b"
            }
            EventKind::Instructions | EventKind::Loads | EventKind::Stores => {
                "Config::counters = exact would count it"
            }
            _ => "only Config::counters = hardware can, on a host with a PMU",
        };
        let does = format_args!(
            "reads 0 and gives no samples, as the {source} source does not measure it; {cure}"
        );
        self.once(event, does);
    }
}
