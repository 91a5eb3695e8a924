// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checks that this build's instruction decoder is whole.
//!
//! Cargo gives all users of iced-x86 in a program the same features, and two of them take AVX out.
//! The tracer would then expect a fault at each such instruction, and lose the guest.

use iced_x86::{Decoder, DecoderOptions};

use super::error::Error;

/// `vmovdqu (%rdi), %ymm0` in the VEX encoding, and `vmovdqu64 (%rdi), %zmm0` in the EVEX one.
const SAMPLES: [&[u8]; 2] = [
    &[0xc5, 0xfe, 0x6f, 0x07],
    &[0x62, 0xf1, 0xfe, 0x48, 0x6f, 0x07],
];

pub(super) fn check() -> Result<(), Error> {
    let decodes = |code| !(Decoder::new(64, code, DecoderOptions::NONE).decode()).is_invalid();
    match SAMPLES.into_iter().all(decodes) {
        true => Ok(()),
        false => Err(Error::Unsupported {
            problem: "this build cannot decode AVX, as a crate in it turns on iced-x86's `no_vex` \
                      or `no_evex`",
            cure: "remove those features, which `cargo tree -e features -i iced-x86` finds, or \
                   build vm-pmu with `default-features = false`",
        }),
    }
}
