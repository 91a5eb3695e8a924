// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the kernel shows in sysfs, and in an event's pages.

use std::fs;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use perf_event_open_sys::bindings::perf_event_mmap_page;
use vmm_sys_util::tempdir::TempDir;
use vmm_sys_util::tempfile::TempFile;

use super::*;
use crate::counting::hardware::page::Page;

#[test]
fn sysfs_names_the_processor_and_its_core_pmus() {
    let folder = TempDir::new().unwrap();
    let sys = folder.as_path();
    let write = |name: &str, text: &str| {
        fs::create_dir_all(sys.join(name).parent().unwrap()).unwrap();
        fs::write(sys.join(name), text).unwrap();
    };
    let identity = |sys| Machine::find(sys).map(|m| (m.identity.family, m.identity.model, m.pmus));
    let jailed = identity(sys).map(|found| (found.0, found.1));
    assert_eq!(
        jailed,
        identity("/sys".as_ref()).map(|found| (found.0, found.1))
    );
    assert!(!Machine::lacks_pmu(sys));

    let alias = "cpu:type:x86,ven0000fam0006mod00B7:feature:,0000,0001\n";
    write("devices/system/cpu/modalias", alias);
    write("bus/event_source/devices/software/type", "1\n");
    assert!(Machine::lacks_pmu(sys));
    write("bus/event_source/devices/cpu_core/type", "4\n");
    write("bus/event_source/devices/cpu_atom/type", "10\n");
    assert!(!Machine::lacks_pmu(sys));
    assert_eq!(identity(sys), Some((6, 0xb7, vec![4, 10])));
}

/// A file that stands in for an event, and a function that writes to it.
fn mapped() -> (Page, impl Fn(usize, &[u8])) {
    let file = TempFile::new().unwrap().into_file();
    file.set_len(8192).unwrap();
    let page = Page::map(&file).unwrap();
    let write = move |offset, bytes: &[u8]| file.write_all_at(bytes, offset as u64).unwrap();
    (page, write)
}

#[test]
fn a_count_is_the_offset_and_the_signed_counter_of_one_version() {
    let (page, write) = mapped();
    let forbidden = |_| unreachable!("RDPMC would fault");
    write(offset_of!(perf_event_mmap_page, pmc_width), &[48]);
    write(offset_of!(perf_event_mmap_page, index), &[3]);
    assert_eq!(page.count(forbidden), None);

    write(offset_of!(perf_event_mmap_page, __bindgen_anon_1), &[4]);
    write(offset_of!(perf_event_mmap_page, offset), &[200]);
    let mut moved = false;
    let count = page.count(|counter| {
        assert_eq!(counter, if moved { 4 } else { 2 });
        if !std::mem::replace(&mut moved, true) {
            write(offset_of!(perf_event_mmap_page, lock), &[2]);
            write(offset_of!(perf_event_mmap_page, index), &[5]);
            return 0;
        }
        (1 << 48) - 30
    });
    assert_eq!(count, Some(170));

    write(offset_of!(perf_event_mmap_page, index), &[0]);
    assert_eq!(page.count(forbidden), None);
}

#[test]
fn throttling_is_found_among_samples_as_the_ring_wraps() {
    let (mut page, write) = mapped();
    let mut head = 0_u64;
    for _ in 0..200 {
        // A sample, a throttle and its end.
        for (kind, size) in [(9, 8), (5, 32), (6, 32)] {
            write(4096 + head as usize % 4096, &[kind, 0, 0, 0, 0, 0, size, 0]);
            head += u64::from(size);
        }
        write(
            offset_of!(perf_event_mmap_page, data_head),
            &head.to_le_bytes(),
        );
        assert_eq!([page.take_throttles(), page.take_throttles()], [1, 0]);
    }
}
