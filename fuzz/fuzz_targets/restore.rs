// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Saved state, from any bytes in a compact format or in JSON.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    use vm_pmu::fuzz::restore;
    match data {
        [0..128, data @ ..] => restore(data, postcard::to_stdvec, |bytes| {
            postcard::from_bytes(bytes)
        }),
        _ => restore(data, serde_json::to_vec, |bytes| {
            serde_json::from_slice(bytes)
        }),
    };
});
