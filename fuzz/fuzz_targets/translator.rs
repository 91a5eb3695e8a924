// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Counting copies of any program, and the way back from anywhere in them.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    vm_pmu::fuzz::translator(data);
});
