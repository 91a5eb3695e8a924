// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What an MSR is to the device, whichever vendor numbers it.

use super::counters::Setting;
use super::unmeasured::Unmeasured;
use crate::sample::{CounterId, CounterSet, Rings};
use crate::spec::event::Selector;
use crate::spec::ibs::DATA_REGISTERS;
use crate::spec::intel::{EventSelect, GLOBAL_FIXED_SHIFT, MAX_EXTRA_MSRS};

/// The meaning of an MSR. Where there is a mask, a write of any other bit faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Register {
    Counter(CounterId, Width),
    Control(Control, u64),
    Constant(u64),
    /// Reads zero, and ignores a write that would start this measurement.
    Idle(Unmeasured),
    Metrics(u64),
    Status,
    StatusClear(u64),
    StatusSet(u64),
    InUse,
    LbrDepth,
    /// One quadword of the branch record of that age.
    Branch(u32, Part),
    LbrTop,
    /// One quadword of the branch record at that place in the ring.
    RingEntry(u32, Part),
}

/// What a write to a counter does with the upper bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Width {
    /// They copy bit 31.
    SignExtended,
    /// Those beyond the counter must be zero.
    Checked,
    /// Those beyond the counter are ignored.
    Truncated,
}

/// A quadword of a branch record, in the order of a PEBS record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    From,
    To,
    Info,
}

/// A register that holds what was written to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Control {
    Select(u8),
    /// By its place in the generation's list.
    Extra(usize),
    Fixed,
    Global,
    Debug,
    DsArea,
    PebsEnable,
    PebsDataCfg,
    /// Intel's IA32_LBR_CTL, or AMD's DebugExtnCtl.
    LbrCtl,
    LbrSelect,
    /// Without the current count, which is the counter's.
    IbsOp,
    IbsData(usize),
    IbsLvt,
}

/// The values of all [`Control`]s.
#[derive(Debug, Default)]
pub(super) struct Controls {
    pub(super) select: [u64; CounterId::MAX_GENERAL as usize],
    pub(super) extra: [u64; MAX_EXTRA_MSRS],
    pub(super) fixed: u64,
    pub(super) global: u64,
    pub(super) debug: u64,
    pub(super) ds_area: u64,
    pub(super) pebs_enable: u64,
    pub(super) pebs_data_cfg: u64,
    pub(super) lbr_ctl: u64,
    pub(super) lbr_select: u64,
    pub(super) ibs_op: u64,
    pub(super) ibs_data: [u64; DATA_REGISTERS.len()],
    pub(super) ibs_lvt: u64,
}

impl Controls {
    pub(super) fn slot(&mut self, control: Control) -> &mut u64 {
        match control {
            Control::Select(number) => &mut self.select[usize::from(number)],
            Control::Extra(place) => &mut self.extra[place],
            Control::Fixed => &mut self.fixed,
            Control::Global => &mut self.global,
            Control::Debug => &mut self.debug,
            Control::DsArea => &mut self.ds_area,
            Control::PebsEnable => &mut self.pebs_enable,
            Control::PebsDataCfg => &mut self.pebs_data_cfg,
            Control::LbrCtl => &mut self.lbr_ctl,
            Control::LbrSelect => &mut self.lbr_select,
            Control::IbsOp => &mut self.ibs_op,
            Control::IbsData(place) => &mut self.ibs_data[place],
            Control::IbsLvt => &mut self.ibs_lvt,
        }
    }
}

impl Control {
    /// Whether the register can hold `value`.
    pub(super) fn accepts(self, value: u64, writable: u64) -> bool {
        // An address must be canonical for the widest paging mode.
        let canonical = matches!(value.cast_signed() >> 56, 0 | -1);
        value & !writable == 0 && (self != Self::DsArea || canonical)
    }
}

/// `bits` if `condition` holds, or else none.
pub(super) fn flag<T: Default>(condition: bool, bits: T) -> T {
    if condition { bits } else { T::default() }
}

/// A counter's bit in the global registers. The IBS counter has none.
pub(super) fn global_bit(id: CounterId) -> u64 {
    let fixed = id.fixed_number().map(|n| GLOBAL_FIXED_SHIFT + n);
    id.general_number().or(fixed).map_or(0, |bit| 1 << bit)
}

pub(super) fn global_bits(counters: CounterSet) -> u64 {
    counters.iter().map(global_bit).sum()
}

/// Decodes the low half of a selector, which both vendors lay out alike.
pub(super) fn decode_select(select: EventSelect) -> (Selector, Setting) {
    let selector = Selector {
        code: select.event().into(),
        umask: select.umask(),
        cmask: select.cmask(),
        edge: select.edge(),
        invert: select.inv(),
        extra: None,
    };
    let setting = Setting {
        rings: Rings {
            kernel: select.os(),
            user: select.usr(),
        },
        enabled: select.en(),
        interrupts: select.int(),
        ..Setting::default()
    };
    (selector, setting)
}
