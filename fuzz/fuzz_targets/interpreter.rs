// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The interpreter and the stepper, on any code, registers and memory.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    vm_pmu::fuzz::interpreter(data);
});
