// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Records without a VM. Fields are spelt as numbers from the kernel's ABI and AMD's manual.

#[cfg(feature = "replay")]
mod file;
#[cfg(feature = "host-records")]
mod host;

use super::*;
use crate::device::{Feature, Overflow, Program};
use crate::sample::{BranchFilter, Level, MemoryOp, Request, Rings, Sample};
use crate::spec::event::{Event, EventKind, Selector};
use crate::testing::perf_data;
use crate::testing::vcpu::FakeVcpu;

const KERNEL: u64 = 0xffff_ffff_8100_0000;
/// The data sources of a load and of a store that hit the L1 cache.
const LOAD: u64 = 0x102_6810_0142;
const STORE: u64 = 0x102_6810_0144;

const USER_BRANCHES: BranchFilter = BranchFilter {
    rings: Rings::USER,
    kinds: BranchFilter::ALL_KINDS,
    call_stack: false,
    depth: 32,
};

fn precise(kind: EventKind) -> Overflow {
    let selector = Selector::default();
    Overflow {
        program: Program {
            event: Event { kind, selector },
            rings: Rings::ALL,
            precise: true,
        },
        request: Request {
            precise: true,
            ..Request::default()
        },
    }
}
