// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Records without a VM. Fields are spelt as numbers from the kernel's ABI and AMD's manual.

#[cfg(feature = "replay")]
mod file;
#[cfg(feature = "host-records")]
mod host;
#[cfg(feature = "host-records")]
mod real_pmu;

use std::time::Instant;

use super::*;
use crate::device::{Backing, Device, Feature, Overflow, Profile, Program};
use crate::sample::{BranchFilter, Level, MemoryOp, Request, Rings, Sample};
use crate::sampling::provider::{Answer, Provider, Stop, Stopped};
use crate::spec::event::{Event, EventKind, Selector};
use crate::spec::models::Model;
use crate::testing::perf_data;
use crate::testing::source::FakeSource;
use crate::testing::vcpu::FakeVcpu;
use crate::warnings::Warnings;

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

/// Asks `provider` at a stop of a guest in ring 3, whose `model` has every feature.
fn ask(
    provider: &mut dyn Provider,
    model: Model,
    overflow: &Overflow,
    why: Stop,
    now: Instant,
) -> Answer {
    let backing = Backing {
        features: Feature::ALL.iter().copied().collect(),
        general_counters: 8,
    };
    let mut vcpu = FakeVcpu::new();
    vcpu.cpu.ring = crate::sample::Ring::User;
    let (device, source) = (
        &mut Device::new(Profile::new(model.identity(), backing)),
        &mut FakeSource::default(),
    );
    provider.ask(
        overflow,
        &mut Stopped {
            why,
            now,
            vcpu: &vcpu,
            device,
            source,
        },
    )
}
