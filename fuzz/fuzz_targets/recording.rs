// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The reader of `perf.data` files, on any bytes.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    vm_pmu::fuzz::recording(data);
});
