// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! How much memory an image needs.

/// One mebibyte.
pub const MIB: u64 = 1 << 20;

/// The memory that Linux needs to unpack an initramfs of `image` bytes. It holds the archive and
/// the files at once, and lets the files fill half of what the archive leaves.
pub fn least_memory(image: u64) -> u64 {
    (3 * image + 160 * MIB).next_multiple_of(2 * MIB)
}
