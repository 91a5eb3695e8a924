// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The neutral meaning of each generation's event encodings.

use std::fmt;

use super::event::EventKind::{self, Cycles, Other};
use super::event::{Encoding, Event, RawEvent, Selector};
use super::generation::Generation;
use super::pebs::PebsFormat;

/// An event as a message names it: by perf's name where it has one, and by its raw encoding.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EventName {
    name: Option<&'static str>,
    pub(crate) raw: RawEvent,
}

impl fmt::Display for EventName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            // Fixed counters and IBS have no event code.
            Some(name) if self.raw.0 & 0xff == 0 => f.write_str(name),
            Some(name) => write!(f, "{name} ({})", self.raw),
            None => self.raw.fmt(f),
        }
    }
}

impl Generation {
    fn encodings(&self) -> impl Iterator<Item = Encoding> {
        self.events.iter().copied().flatten().copied()
    }

    /// Whether any encoding counts `kind`.
    pub(crate) fn counts(&self, kind: EventKind) -> bool {
        self.encodings().any(|encoding| encoding.2 == kind)
    }

    /// Before adaptive PEBS only retirement events are precise, so Linux asks for precise cycles as
    /// the cycles whose retirements stay below a number that no cycle reaches.
    fn is_cycles_alias(&self, selector: Selector) -> bool {
        self.pebs
            .is_some_and(|pebs| pebs.format == PebsFormat::Skylake)
            && matches!((selector.code, selector.umask), (0xc0, 0 | 1) | (0xc2, 1))
            && selector.cmask >= 10
            && selector.invert
            && !selector.edge
    }

    pub(crate) fn name_of(&self, event: Event) -> EventName {
        let raw = RawEvent::of(event.selector);
        let listed = self.perf_names.iter().find(|listed| listed.0 == raw.0);
        let name = event.kind.name().or(listed.map(|listed| listed.1));
        EventName { name, raw }
    }

    /// What `selector` counts on this generation.
    pub(crate) fn classify(&self, selector: Selector) -> Event {
        // Without a counter mask, the invert flag has no effect.
        let kind = if selector.cmask == 0 && !selector.edge {
            self.encodings()
                .find(|&(code, umask, _)| (code, umask) == (selector.code, selector.umask))
                .map_or(Other, |(.., kind)| kind)
        } else if self.is_cycles_alias(selector) {
            Cycles
        } else {
            Other
        };
        Event { kind, selector }
    }
}

#[cfg(test)]
mod tests;
