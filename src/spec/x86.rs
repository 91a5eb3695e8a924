// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The parts of the x86-64 architecture that are not the PMU's (Intel SDM, volume 3A).

pub(crate) const PAGE_SIZE: u64 = 4096;
pub(crate) const LARGE_PAGE: u64 = 512 * PAGE_SIZE;
pub(crate) const MAX_INSTRUCTION_LEN: usize = 15;

pub(crate) const CR0_EM: u64 = 1 << 2;
pub(crate) const CR0_TS: u64 = 1 << 3;
pub(crate) const CR0_WP: u64 = 1 << 16;
pub(crate) const CR4_PCE: u64 = 1 << 8;
pub(crate) const CR4_LA57: u64 = 1 << 12;
pub(crate) const CR4_SMEP: u64 = 1 << 20;
pub(crate) const CR4_SMAP: u64 = 1 << 21;
pub(crate) const CR4_CET: u64 = 1 << 23;
pub(crate) const CR4_PKS: u64 = 1 << 24;
pub(crate) const CR4_LASS: u64 = 1 << 27;
pub(crate) const CR4_FRED: u64 = 1 << 32;
pub(crate) const EFER_SCE: u64 = 1 << 0;
pub(crate) const EFER_LMA: u64 = 1 << 10;

pub(crate) const RFLAGS_CF: u64 = 1 << 0;
pub(crate) const RFLAGS_PF: u64 = 1 << 2;
pub(crate) const RFLAGS_AF: u64 = 1 << 4;
pub(crate) const RFLAGS_ZF: u64 = 1 << 6;
pub(crate) const RFLAGS_SF: u64 = 1 << 7;
pub(crate) const RFLAGS_TF: u64 = 1 << 8;
pub(crate) const RFLAGS_IF: u64 = 1 << 9;
pub(crate) const RFLAGS_DF: u64 = 1 << 10;
pub(crate) const RFLAGS_OF: u64 = 1 << 11;
pub(crate) const RFLAGS_STATUS: u64 =
    RFLAGS_CF | RFLAGS_PF | RFLAGS_AF | RFLAGS_ZF | RFLAGS_SF | RFLAGS_OF;
pub(crate) const RFLAGS_NT: u64 = 1 << 14;
pub(crate) const RFLAGS_RF: u64 = 1 << 16;
pub(crate) const RFLAGS_AC: u64 = 1 << 18;

pub(crate) const PTE_PRESENT: u64 = 1 << 0;
pub(crate) const PTE_WRITABLE: u64 = 1 << 1;
pub(crate) const PTE_USER: u64 = 1 << 2;
pub(crate) const PTE_ACCESSED: u64 = 1 << 5;
pub(crate) const PTE_DIRTY: u64 = 1 << 6;
pub(crate) const PTE_LARGE: u64 = 1 << 7;
pub(crate) const PTE_NO_EXECUTE: u64 = 1 << 63;
pub(crate) const PTE_ADDRESS: u64 = 0x000f_ffff_ffff_f000;

pub(crate) const VECTOR_DB: u8 = 1;
pub(crate) const VECTOR_BP: u8 = 3;
pub(crate) const VECTOR_UD: u8 = 6;
pub(crate) const VECTOR_GP: u8 = 13;
pub(crate) const VECTOR_PF: u8 = 14;

pub(crate) const MSR_SYSENTER_EIP: u32 = 0x176;
pub(crate) const MSR_U_CET: u32 = 0x6a0;
pub(crate) const MSR_S_CET: u32 = 0x6a2;
pub(crate) const MSR_STAR: u32 = 0xc000_0081;
pub(crate) const MSR_LSTAR: u32 = 0xc000_0082;
pub(crate) const MSR_CSTAR: u32 = 0xc000_0083;
pub(crate) const MSR_FMASK: u32 = 0xc000_0084;

// General registers, by their number in instruction encodings.
pub(crate) const RAX: usize = 0;
pub(crate) const RCX: usize = 1;
pub(crate) const RDX: usize = 2;
pub(crate) const RBX: usize = 3;
pub(crate) const RSP: usize = 4;
pub(crate) const RBP: usize = 5;
pub(crate) const RSI: usize = 6;
pub(crate) const RDI: usize = 7;
pub(crate) const R11: usize = 11;
