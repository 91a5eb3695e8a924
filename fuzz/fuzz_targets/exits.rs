// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The KVM adapter, with any exits in any order.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    vm_pmu::fuzz::exits(data);
});
