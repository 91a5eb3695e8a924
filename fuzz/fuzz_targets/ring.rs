// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The reader of a ring buffer, with any contents, head and tail.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    vm_pmu::fuzz::ring(data);
});
