// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The adapter, without KVM.

mod bursts;
mod debugging;
mod exits;
mod hosts;
mod interrupts;

use super::config::{Config, Counters};
use super::fake::Vmm;
use crate::spec::models::Model;
use crate::testing::machine::KERNEL_CODE;

const SELECT: u32 = 0x186;
const GLOBAL: u32 = 0x38f;
const COUNTER: u32 = 0x4c1;

/// The #GP handler of the guest.
const TRAP: u64 = KERNEL_CODE + 13 * 16;

fn config(counters: Counters) -> Config {
    Config {
        model: Some(Model::Spr),
        counters: Some(counters),
        // The tests put the vCPU anywhere, and expect it to stay there.
        bursts: false,
        ..Config::default()
    }
}

/// A guest that has used its PMU, and left 42 in a stopped counter.
fn profiling() -> Vmm {
    let mut vmm = Vmm::new(&config(Counters::Clock));
    vmm.msr(COUNTER, Some(42)).unwrap();
    vmm
}
