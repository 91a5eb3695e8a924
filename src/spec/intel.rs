// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Intel's counter registers (Intel SDM, volume 3B, "Performance Monitoring", and volume 4).

use bitfield_struct::bitfield;

pub(crate) const IA32_PMC0: u32 = 0xc1;
pub(crate) const IA32_PERFEVTSEL0: u32 = 0x186;
pub(crate) const MSR_OFFCORE_RSP_0: u32 = 0x1a6;
pub(crate) const MSR_OFFCORE_RSP_1: u32 = 0x1a7;
pub(crate) const IA32_DEBUGCTL: u32 = 0x1d9;
pub(crate) const IA32_FIXED_CTR0: u32 = 0x309;
pub(crate) const IA32_PERF_METRICS: u32 = 0x329;
pub(crate) const IA32_PERF_CAPABILITIES: u32 = 0x345;
pub(crate) const IA32_FIXED_CTR_CTRL: u32 = 0x38d;
pub(crate) const IA32_PERF_GLOBAL_STATUS: u32 = 0x38e;
pub(crate) const IA32_PERF_GLOBAL_CTRL: u32 = 0x38f;
pub(crate) const IA32_PERF_GLOBAL_STATUS_RESET: u32 = 0x390;
pub(crate) const IA32_PERF_GLOBAL_STATUS_SET: u32 = 0x391;
pub(crate) const IA32_PERF_GLOBAL_INUSE: u32 = 0x392;
pub(crate) const IA32_PEBS_ENABLE: u32 = 0x3f1;
pub(crate) const MSR_PEBS_DATA_CFG: u32 = 0x3f2;
pub(crate) const MSR_PEBS_LD_LAT: u32 = 0x3f6;
pub(crate) const MSR_PEBS_FRONTEND: u32 = 0x3f7;
pub(crate) const IA32_A_PMC0: u32 = 0x4c1;
pub(crate) const IA32_DS_AREA: u32 = 0x600;
pub(crate) const MSR_SNOOP_RSP_0: u32 = 0x1328;
pub(crate) const MSR_SNOOP_RSP_1: u32 = 0x1329;

/// The energy registers that KVM reads as zero. They lie between the DS area and the legacy LBR.
pub(crate) const RAPL_MSRS: [u32; 5] = [0x606, 0x611, 0x619, 0x639, 0x641];

/// IA32_PERFEVTSELx, which says what a general counter counts. The low half is the same on AMD.
#[bitfield(u64)]
pub(crate) struct EventSelect {
    pub(crate) event: u8,
    pub(crate) umask: u8,
    pub(crate) usr: bool,
    pub(crate) os: bool,
    pub(crate) edge: bool,
    pub(crate) pin_control: bool,
    /// Interrupt on overflow.
    pub(crate) int: bool,
    pub(crate) any_thread: bool,
    pub(crate) en: bool,
    pub(crate) inv: bool,
    /// Count the cycles that have at least this many events.
    pub(crate) cmask: u8,
    pub(crate) in_tx: bool,
    pub(crate) in_txcp: bool,
    pub(crate) adaptive: bool,
    pub(crate) lbr_log: bool,
    #[bits(28)]
    __: u32,
}

// Fixed counter 0's bits. Each further counter's lie four places higher.
pub(crate) const FIXED_CTRL_OS: u64 = 1 << 0;
pub(crate) const FIXED_CTRL_USR: u64 = 1 << 1;
pub(crate) const FIXED_CTRL_PMI: u64 = 1 << 3;
pub(crate) const FIXED_CTRL_ADAPTIVE: u64 = 1 << 32;

/// The bit of fixed counter 0 in the global registers.
pub(crate) const GLOBAL_FIXED_SHIFT: u8 = 32;

/// The bit of fixed counter `number` in the global registers.
pub(crate) const fn fixed(number: u8) -> u64 {
    1 << (GLOBAL_FIXED_SHIFT + number)
}

pub(crate) const GLOBAL_PERF_METRICS: u64 = 1 << 48;
/// The same on AMD.
pub(crate) const GLOBAL_LBR_FROZEN: u64 = 1 << 58;
pub(crate) const GLOBAL_COUNTERS_FROZEN: u64 = 1 << 59;
pub(crate) const GLOBAL_PEBS_THRESHOLD: u64 = 1 << 62;
/// Processor Trace, SGX, uncore and "condition changed": never set here, but a guest may clear
/// them.
pub(crate) const GLOBAL_FOREIGN: u64 = 1 << 55 | 1 << 60 | 1 << 61 | 1 << 63;
pub(crate) const GLOBAL_INUSE_PMI: u64 = 1 << 63;

pub(crate) const DEBUGCTL_LBR: u64 = 1 << 0;
pub(crate) const DEBUGCTL_BTF: u64 = 1 << 1;
pub(crate) const DEBUGCTL_BUS_LOCK_DETECT: u64 = 1 << 2;
pub(crate) const DEBUGCTL_FREEZE_LBRS_ON_PMI: u64 = 1 << 11;
pub(crate) const DEBUGCTL_FREEZE_PERFMON_ON_PMI: u64 = 1 << 12;
pub(crate) const DEBUGCTL_FREEZE_WHILE_SMM: u64 = 1 << 14;
pub(crate) const DEBUGCTL_RTM: u64 = 1 << 15;

pub(crate) const CAPABILITIES_PEBS_TRAP: u64 = 1 << 6;
pub(crate) const CAPABILITIES_PEBS_REGISTERS: u64 = 1 << 7;
pub(crate) const CAPABILITIES_PEBS_FORMAT_SHIFT: u32 = 8;
pub(crate) const CAPABILITIES_FULL_WIDTH_WRITES: u64 = 1 << 13;
pub(crate) const CAPABILITIES_PEBS_BASELINE: u64 = 1 << 14;
pub(crate) const CAPABILITIES_PERF_METRICS: u64 = 1 << 15;

pub(crate) const MISC_ENABLE_PERFMON: u64 = 1 << 7;
pub(crate) const MISC_ENABLE_BTS_UNAVAILABLE: u64 = 1 << 11;
pub(crate) const MISC_ENABLE_PEBS_UNAVAILABLE: u64 = 1 << 12;

// RDPMC's counter types, in the upper half of ECX.
pub(crate) const RDPMC_GENERAL: u32 = 0;
pub(crate) const RDPMC_METRICS: u32 = 0x2000;
pub(crate) const RDPMC_FIXED: u32 = 0x4000;

/// The most extra MSRs of any generation.
pub(crate) const MAX_EXTRA_MSRS: usize = 5;

/// A register that qualifies some events.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ExtraMsr {
    pub(crate) index: u32,
    pub(crate) writable: u64,
    /// The events that use it: the unit mask above the event code.
    pub(crate) events: &'static [u16],
}

pub(super) const fn offcore(index: u32, events: &'static [u16]) -> ExtraMsr {
    ExtraMsr {
        index,
        writable: 0x3f_ffff_ffff,
        events,
    }
}

pub(super) const fn load_latency(events: &'static [u16]) -> ExtraMsr {
    ExtraMsr {
        index: MSR_PEBS_LD_LAT,
        writable: 0xffff,
        events,
    }
}

pub(super) const fn front_end(events: &'static [u16]) -> ExtraMsr {
    ExtraMsr {
        index: MSR_PEBS_FRONTEND,
        writable: 0x7f_ff1f,
        events,
    }
}

pub(super) const fn unchecked(index: u32, events: &'static [u16]) -> ExtraMsr {
    ExtraMsr {
        index,
        writable: u64::MAX,
        events,
    }
}
