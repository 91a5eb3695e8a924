// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The page walker, on any page tables.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    vm_pmu::fuzz::paging(data);
});
