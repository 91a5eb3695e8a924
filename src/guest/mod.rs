// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest as the device sees it: a stopped vCPU, and memory through its page tables.

#![forbid(unsafe_code)]

mod breakpoint;
mod cpu;
mod entry;
mod frames;
mod paging;
mod tables;
mod trap;

pub(crate) use breakpoint::{Breakpoint, Breakpoints, DEBUG_REGISTERS};
pub(crate) use cpu::{Cpu, Detour, Table, Vcpu};
pub(crate) use entry::{Context, PageFault, SystemCalls, selectors};
pub(crate) use frames::PageFrame;
pub(crate) use paging::{Access, Fault, Linear, Paging, Physical};
pub(crate) use tables::{Descriptor, Frame, Gate};
pub(crate) use trap::PmuAccess;
