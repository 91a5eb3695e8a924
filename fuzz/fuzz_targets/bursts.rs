// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Committed runs of any kernel code, against forecasts of the same.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    vm_pmu::fuzz::bursts(data);
});
