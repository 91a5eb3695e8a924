// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! MSR and RDPMC sequences, samples and branches, on every model and with any guest memory.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    vm_pmu::fuzz::msrs(data);
});
