// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The tracer and its sources, with a vCPU that turns up anywhere.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    vm_pmu::fuzz::tracer(data);
});
