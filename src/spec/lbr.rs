// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Last branch records (Intel SDM, volume 3B, "Last Branch Records").

use bitfield_struct::bitfield;

pub(crate) const MSR_LBR_SELECT: u32 = 0x1c8;
pub(crate) const MSR_LASTBRANCH_TOS: u32 = 0x1c9;
pub(crate) const MSR_LASTBRANCH_0_FROM_IP: u32 = 0x680;
pub(crate) const MSR_LASTBRANCH_0_TO_IP: u32 = 0x6c0;
pub(crate) const MSR_LBR_INFO_0: u32 = 0xdc0;

// A set bit suppresses its branches. AMD has the same nine filters.
pub(crate) const LBR_SELECT_CPL_EQ_0: u64 = 1 << 0;
pub(crate) const LBR_SELECT_CPL_NEQ_0: u64 = 1 << 1;
pub(crate) const LBR_SELECT_JCC: u64 = 1 << 2;
pub(crate) const LBR_SELECT_NEAR_REL_CALL: u64 = 1 << 3;
pub(crate) const LBR_SELECT_NEAR_IND_CALL: u64 = 1 << 4;
pub(crate) const LBR_SELECT_NEAR_RET: u64 = 1 << 5;
pub(crate) const LBR_SELECT_NEAR_IND_JMP: u64 = 1 << 6;
pub(crate) const LBR_SELECT_NEAR_REL_JMP: u64 = 1 << 7;
pub(crate) const LBR_SELECT_FAR_BRANCH: u64 = 1 << 8;
pub(crate) const LBR_SELECT_FILTERS: u64 = 0x1ff;
pub(crate) const LBR_SELECT_EN_CALLSTACK: u64 = 1 << 9;

pub(crate) const IA32_LBR_INFO_0: u32 = 0x1200;
pub(crate) const IA32_LBR_CTL: u32 = 0x14ce;
pub(crate) const IA32_LBR_DEPTH: u32 = 0x14cf;
pub(crate) const IA32_LBR_FROM_0: u32 = 0x1500;
pub(crate) const IA32_LBR_TO_0: u32 = 0x1600;

pub(crate) const LBR_CTL_EN: u64 = 1 << 0;
pub(crate) const LBR_CTL_OS: u64 = 1 << 1;
pub(crate) const LBR_CTL_USR: u64 = 1 << 2;
pub(crate) const LBR_CTL_CALL_STACK: u64 = 1 << 3;
pub(crate) const LBR_CTL_COND: u64 = 1 << 16;
pub(crate) const LBR_CTL_NEAR_REL_JMP: u64 = 1 << 17;
pub(crate) const LBR_CTL_NEAR_IND_JMP: u64 = 1 << 18;
pub(crate) const LBR_CTL_NEAR_REL_CALL: u64 = 1 << 19;
pub(crate) const LBR_CTL_NEAR_IND_CALL: u64 = 1 << 20;
pub(crate) const LBR_CTL_NEAR_RET: u64 = 1 << 21;
pub(crate) const LBR_CTL_OTHER_BRANCH: u64 = 1 << 22;
pub(crate) const LBR_CTL_TYPES: u64 = 0x7f << 16;

/// The values that IA32_LBR_DEPTH takes.
pub(crate) const LBR_DEPTHS: [u64; 3] = [8, 16, 32];

/// The general counters whose events a branch record can count.
pub(crate) const LOGGED_COUNTERS: u8 = 4;
pub(crate) const LBR_INFO_MAX_COUNT: u8 = 3;

/// IA32_LBR_x_INFO. The legacy MSR_LBR_INFO_x has only the cycles and the last three flags.
#[bitfield(u64)]
pub(crate) struct LbrInfo {
    /// Since the previous record.
    pub(crate) cycles: u16,
    __: u16,
    /// Two bits for each of the [`LOGGED_COUNTERS`].
    pub(crate) counts: u8,
    __: u16,
    #[bits(4)]
    pub(crate) branch_type: u8,
    pub(crate) cycles_valid: bool,
    pub(crate) tsx_abort: bool,
    pub(crate) in_tsx: bool,
    pub(crate) mispredicted: bool,
}

/// A family of branch registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LbrFormat {
    /// A ring with a top of stack, in format 5.
    Legacy,
    Architectural,
    /// AMD's LbrExtV2.
    AmdV2,
}

impl LbrFormat {
    /// The number of entries after a reset, which is also the most.
    pub(crate) fn depth(self) -> u8 {
        match self {
            Self::Legacy | Self::Architectural => 32,
            Self::AmdV2 => 16,
        }
    }

    /// The format field of IA32_PERF_CAPABILITIES.
    pub(crate) fn capability(self) -> u64 {
        match self {
            Self::Legacy => 5,
            Self::Architectural => 0x3f,
            Self::AmdV2 => 0,
        }
    }
}
