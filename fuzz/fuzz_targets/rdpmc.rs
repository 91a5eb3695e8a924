// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The search for an RDPMC behind a #GP, with any frame, descriptors and code.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    vm_pmu::fuzz::rdpmc(data);
});
