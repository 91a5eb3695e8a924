// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Advice to the kernel on private, anonymous memory.

use vm_memory::GuestRegionMmap;

/// Makes these whole pages read zero, and frees them.
pub(crate) fn discard(region: &GuestRegionMmap, offset: usize, len: usize) {
    assert!(offset + len <= region.size());
    // SAFETY: the range lies in a mapping that only volatile accesses reach, so its bytes may change.
    unsafe { libc::madvise(region.as_ptr().add(offset).cast(), len, libc::MADV_DONTNEED) };
}

/// Keeps a little use of the region from taking a huge page. A kernel without those refuses.
pub(crate) fn keep_pages_small(region: &GuestRegionMmap) {
    // SAFETY: the range is a mapping, and the advice changes no content.
    unsafe { libc::madvise(region.as_ptr().cast(), region.size(), libc::MADV_NOHUGEPAGE) };
}
