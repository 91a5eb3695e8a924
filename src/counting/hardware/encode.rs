// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Turns what a guest counts into the attributes of a host event.

use perf_event_open_sys::bindings::{PERF_FORMAT_GROUP, perf_event_attr};

use super::cores::Core;
use super::machine::Machine;
use crate::device::Program;
use crate::sample::Rings;
use crate::spec::event::RawEvent;
use crate::spec::event::{Event, EventKind, Selector};
use crate::spec::identity::{Identity, Vendor};
use crate::spec::intel::EventSelect;

/// A period that no counter reaches. Only an event that was opened with a period can get another.
pub(super) const ENDLESS: u64 = 1 << 47;

/// The unit mask of the first top-down metric, whose event code is zero.
const FIRST_METRIC: u8 = 0x80;

/// An event in the host's encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HostEvent {
    /// What it counts without its counter mask and edge flag. `Other` for a guest's own encoding.
    pub(super) kind: EventKind,
    /// On a hybrid processor, that of the performance cores.
    pub(super) selector: Selector,
    pub(super) rings: Rings,
    /// The number of top-down metrics in its group. The leader of such a group cannot have a period.
    pub(super) metrics: u8,
}

const fn plain(code: u16, umask: u8) -> Selector {
    Selector {
        code,
        umask,
        cmask: 0,
        edge: false,
        invert: false,
        extra: None,
    }
}

impl HostEvent {
    /// What it counts as it is.
    pub(super) fn counts(&self) -> EventKind {
        match self.selector.cmask == 0 && !self.selector.edge {
            true => self.kind,
            false => EventKind::Other,
        }
    }

    /// The attributes of this event on `core`. It starts disabled.
    pub(super) fn leader(&self, core: Core) -> perf_event_attr {
        let mut attr = self.attributes(core.pmu, self.selector);
        if let Some(own) = core.encode(self.kind) {
            attr.config = attr.config & !RawEvent::of(self.selector).0 | own;
        }
        attr.set_disabled(1);
        // The kernel would otherwise share the counter out in turns, and say nothing.
        attr.set_pinned(1);
        match self.metrics {
            0 => attr.sample_period = ENDLESS,
            _ => attr.read_format = PERF_FORMAT_GROUP.into(),
        }
        attr
    }

    /// The attributes of the rest of its group.
    pub(super) fn members(&self, pmu: u32) -> impl Iterator<Item = perf_event_attr> {
        (0..self.metrics).map(move |metric| self.attributes(pmu, plain(0, FIRST_METRIC + metric)))
    }

    /// `precise_ip` stays zero: PEBS does not run in a guest, and with it the counter would not.
    fn attributes(&self, pmu: u32, selector: Selector) -> perf_event_attr {
        let mut attr = perf_event_attr {
            type_: pmu,
            config: EventSelect::from_bits(RawEvent::of(selector).0)
                .with_edge(selector.edge)
                .with_inv(selector.invert)
                .with_cmask(selector.cmask)
                .into(),
            ..perf_event_attr::default()
        };
        attr.config1 = selector.extra.unwrap_or(0);
        attr.set_exclude_host(1);
        attr.set_exclude_user((!self.rings.user).into());
        attr.set_exclude_kernel((!self.rings.kernel).into());
        attr
    }
}

/// What `event` would count for `guest` without its counter mask and edge flag.
pub(super) fn base_kind(guest: Identity, event: Event) -> EventKind {
    let base = plain(event.selector.code, event.selector.umask);
    match event.kind {
        EventKind::Other => guest.generation().classify(base).kind,
        kind => kind,
    }
}

impl Machine {
    /// This host's encoding of `kind`, for a guest's `fixed` counter or for a general one.
    ///
    /// Instructions and cycles get their general encodings, which every kernel also puts on the
    /// fixed counters. A kernel that does not know a pseudo-encoding accepts it, and counts nothing.
    pub(super) fn encode(&self, kind: EventKind, fixed: bool) -> Option<Selector> {
        let generation = self.generation();
        let encodings = generation.events.iter().copied().flatten();
        let mut matching = encodings.filter(|encoding| encoding.0 != 0 && encoding.2 == kind);
        let general = matching.next().map(|&(code, umask, _)| plain(code, umask));
        match (generation.vendor, kind) {
            // On older cores the general encoding counts the crystal clock.
            (Vendor::Intel, EventKind::RefCycles) => {
                let general = general.filter(|_| !fixed && self.is_listed());
                general.or(Some(plain(0, 3)))
            }
            (Vendor::Intel, EventKind::Slots) if fixed => general.map(|_| plain(0, 4)),
            _ => general.or_else(|| {
                let mut each = self.cores().map(|core| core.encode(kind));
                let [code, umask, ..] = each.next()??.to_le_bytes();
                each.all(|own| own.is_some())
                    .then_some(plain(code.into(), umask))
            }),
        }
    }

    /// The host event that counts `program` for `guest`, or that paces its samples.
    pub(super) fn translate(&self, guest: Identity, program: &Program) -> Option<HostEvent> {
        use EventKind::*;
        let Event { kind, selector } = program.event;
        let fixed = guest.vendor == Vendor::Intel && selector.code == 0;
        let raw = self.shares_codes_with(guest).then_some((Other, selector));
        let neutral = |kind, fixed| Some((kind, self.encode(kind, fixed)?));
        let paced_by = |kind| neutral(kind, false).or(neutral(Cycles, false));
        let (kind, selector) = match kind {
            IbsOp { counts_cycles } => paced_by(if counts_cycles { Cycles } else { Instructions }),
            // The latency events count only under PEBS.
            Loads | LoadLatency if program.precise => paced_by(Loads),
            Stores | StoreSampling if program.precise => paced_by(Stores),
            LoadLatency | StoreSampling | LoadLatencyAux => raw,
            Other => raw.or_else(|| self.qualified(guest, program.event)),
            _ => neutral(kind, fixed),
        }?;
        let grouped = fixed && kind == Slots;
        if grouped && self.generation().metrics < guest.generation().metrics {
            return None;
        }
        Some(HostEvent {
            kind,
            selector,
            rings: program.rings,
            metrics: u8::from(grouped) * guest.generation().metrics,
        })
    }

    /// The event that paces the samples of a precise memory event, where its own does not work.
    pub(super) fn pace_by_cycles(&self, program: &Program) -> Option<HostEvent> {
        let kind = program.event.kind;
        let is_paced = kind.is_access() || matches!(kind, EventKind::IbsOp { .. });
        (is_paced && program.precise).then_some(HostEvent {
            kind: EventKind::Cycles,
            selector: self.encode(EventKind::Cycles, false)?,
            rings: program.rings,
            metrics: 0,
        })
    }

    /// An event with a neutral meaning, under a counter mask or an edge flag.
    fn qualified(&self, guest: Identity, event: Event) -> Option<(EventKind, Selector)> {
        let kind = base_kind(guest, event);
        let base = self.encode(kind, false).filter(|base| base.code != 0)?;
        let selector = Selector {
            code: base.code,
            umask: base.umask,
            extra: None,
            ..event.selector
        };
        Some((kind, selector))
    }
}
