// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! AMD's core counters and branch records (AMD64 APM, volume 2, "Software Debug and Performance
//! Resources").

use bitfield_struct::bitfield;

pub(crate) const LBR_SELECT: u32 = 0xc000_010e;
pub(crate) const DEBUG_EXTN_CTL: u32 = 0xc000_010f;
pub(crate) const PERF_CNTR_GLOBAL_STATUS: u32 = 0xc000_0300;
pub(crate) const PERF_CNTR_GLOBAL_CTL: u32 = 0xc000_0301;
pub(crate) const PERF_CNTR_GLOBAL_STATUS_CLR: u32 = 0xc000_0302;
pub(crate) const PERF_CNTR_GLOBAL_STATUS_SET: u32 = 0xc000_0303;
/// The first four selectors, and then their counters, under their oldest numbers.
pub(crate) const PERF_LEGACY_CTL0: u32 = 0xc001_0000;
/// Selectors and counters alternate from here.
pub(crate) const PERF_CTL0: u32 = 0xc001_0200;
/// Sources and targets alternate from here, youngest first.
pub(crate) const LAST_BRANCH_STACK_FROM0: u32 = 0xc001_0300;

pub(crate) const LEGACY_COUNTERS: u8 = 4;
pub(crate) const CORE_COUNTERS: u8 = 6;

/// PERF_CTL's upper half. The lower is an [`EventSelect`](super::intel::EventSelect).
#[bitfield(u64)]
pub(crate) struct PerfCtl {
    pub(crate) low: u32,
    /// Bits 11:8 of the event.
    #[bits(4)]
    pub(crate) event_high: u16,
    #[bits(4)]
    __: u8,
    pub(crate) guest_only: bool,
    pub(crate) host_only: bool,
    #[bits(22)]
    __: u32,
}

/// The event that lends a counter to its even neighbour.
pub(crate) const EVENT_MERGE: u16 = 0xfff;

/// The performance monitoring pins.
pub(crate) const DEBUG_CTL_PINS: u64 = 0b111 << 3;
pub(crate) const DEBUG_EXTN_CTL_LBR_EN: u64 = 1 << 6;

pub(crate) const BRANCH_FROM_MISPREDICTED: u64 = 1 << 63;
pub(crate) const BRANCH_TO_ADDRESS: u64 = (1 << 61) - 1;
pub(crate) const BRANCH_TO_VALID: u64 = 1 << 63;
