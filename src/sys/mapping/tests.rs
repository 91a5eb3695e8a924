// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A counting event's pages, with a file in the kernel's place.

use std::fs::File;
use std::os::unix::fs::FileExt;

use vmm_sys_util::tempfile::TempFile;

use super::*;
use crate::sys::RingBuffer;

/// A file that stands in for an event, and a function that writes to it.
fn fake_event() -> (File, impl Fn(usize, &[u8])) {
    let file = TempFile::new().unwrap().into_file();
    file.set_len(8192).unwrap();
    let event = file.try_clone().unwrap();
    let write = move |offset, bytes: &[u8]| file.write_all_at(bytes, offset as u64).unwrap();
    (event, write)
}

#[test]
fn a_count_is_the_offset_and_the_signed_counter_of_one_version() {
    let (event, write) = fake_event();
    let page = Mapping::new(&event, 1, false).unwrap();
    let forbidden = |_| unreachable!("RDPMC would fault");
    write(field!(pmc_width), &[48]);
    write(field!(index), &[3]);
    assert_eq!(page.count(forbidden), None);

    write(field!(__bindgen_anon_1), &[4]);
    write(field!(offset), &[200]);
    let mut moved = false;
    let count = page.count(|counter| {
        assert_eq!(counter, if moved { 4 } else { 2 });
        if !std::mem::replace(&mut moved, true) {
            write(field!(lock), &[2]);
            write(field!(index), &[5]);
            return 0;
        }
        (1 << 48) - 30
    });
    assert_eq!(count, Some(170));

    write(field!(index), &[0]);
    assert_eq!(page.count(forbidden), None);
}

#[test]
fn throttling_is_found_among_samples_as_the_ring_wraps() {
    let (event, write) = fake_event();
    let mut page = RingBuffer::map_overwriting(&event).unwrap();
    let mut head = 0_u64;
    for _ in 0..200 {
        // A sample, a throttle and its end.
        for (kind, size) in [(9, 8), (5, 32), (6, 32)] {
            write(4096 + head as usize % 4096, &[kind, 0, 0, 0, 0, 0, size, 0]);
            head += u64::from(size);
        }
        write(field!(data_head), &head.to_le_bytes());
        let logs = [page.take_log(), page.take_log()];
        assert_eq!(
            logs.map(|log| [log.overflows, log.throttles]),
            [[1; 2], [0; 2]]
        );
    }
    write(field!(data_head), &(head + 8192).to_le_bytes());
    assert_eq!(page.take_log().throttles, 1, "records were overwritten");
}
