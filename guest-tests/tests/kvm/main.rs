// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tests of the library's API against KVM, with a guest of a few instructions.
//!
//! They never use this machine's KVM. The first to run copies this program into the emulated host
//! and runs them all there, and each then reports what became of its copy.

#[macro_use]
mod harness;
#[macro_use]
mod guest;
mod machine;

mod bursts;
mod debugging;
mod emulator;
mod hostile;
mod interrupts;
mod nested;
mod rdpmc;
mod saving;
mod setup;

#[test]
fn the_example_samples_its_guest_across_a_snapshot() {
    let output = harness::outcome("example");
    assert!(output.contains("the guest took 10 interrupts"), "{output}");
}
