// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The running kernel's own ring, filled by page faults at known addresses.

use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::process::Command;

use perf_event_open_sys::bindings::*;
use vm_memory::{Bytes, MmapRegion, VolatileMemory};

use super::*;
use crate::sampling::perf::record::Layout;
use crate::sys::PerfEvent;
use crate::testing::tracee::Tracee;

const PAGE: usize = 4096;

/// A ring of one page, and fresh pages to touch.
struct Faults {
    ring: RingBuffer,
    layout: Layout,
    event: PerfEvent,
    memory: MmapRegion,
    touched: usize,
}

/// What a ring has delivered.
#[derive(Default)]
struct Seen {
    pages: Vec<usize>,
    /// The program's other faults.
    others: u64,
    lost: u64,
}

/// Its 40 bytes do not divide the ring, so records come to straddle the end.
const SAMPLE_SIZE: usize = 40;

impl Faults {
    fn new(pages: usize) -> Self {
        let mut attr = perf_event_attr {
            type_: PERF_TYPE_SOFTWARE,
            config: PERF_COUNT_SW_PAGE_FAULTS.into(),
            sample_type: (PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_ADDR)
                .into(),
            ..perf_event_attr::default()
        };
        attr.sample_period = 1;
        attr.set_disabled(1);
        attr.set_exclude_kernel(1);
        let event = PerfEvent::open(attr, 0, None)
            .expect("this test needs perf_event_open: set kernel.perf_event_paranoid to 2 or less");
        let memory = MmapRegion::new(pages * PAGE).unwrap();
        // A page must fault exactly once, also if another test forks just after it has.
        for advice in [libc::MADV_NOHUGEPAGE, libc::MADV_DONTFORK] {
            // SAFETY: the range is all of `memory`, and the advice leaves its contents alone.
            let result = unsafe { libc::madvise(memory.as_ptr().cast(), memory.size(), advice) };
            assert!(result == 0 || advice == libc::MADV_NOHUGEPAGE);
        }
        Self {
            ring: RingBuffer::map(&event, 1).unwrap(),
            layout: Layout::of(&attr),
            event,
            memory,
            touched: 0,
        }
    }

    fn touch(&mut self, pages: usize) {
        self.event.set_enabled(true).unwrap();
        for page in self.touched..self.touched + pages {
            let memory = self.memory.as_volatile_slice();
            memory.write_obj(1u8, page * PAGE).unwrap();
        }
        self.event.set_enabled(false).unwrap();
        self.touched += pages;
    }

    fn drain(&mut self, seen: &mut Seen) {
        let base = self.memory.as_ptr() as usize;
        assert!(self.ring.drain(|record| {
            seen.lost += record.lost();
            let Some(host) = self.layout.parse(record) else {
                return assert_eq!(record.header.kind, PERF_RECORD_LOST);
            };
            assert_eq!(
                (record.header.size.into(), host.in_guest),
                (SAMPLE_SIZE, false)
            );
            let address = host.sample.memory.unwrap().address.unwrap() as usize;
            let offset = address.wrapping_sub(base);
            if offset < self.memory.size() {
                seen.pages.push(offset / PAGE);
            } else {
                seen.others += 1;
            }
        }));
    }
}

#[test]
fn every_record_survives_wrap_around() {
    let mut faults = Faults::new(1000);
    let mut seen = Seen::default();
    for _ in 0..25 {
        faults.touch(40);
        faults.drain(&mut seen);
    }
    assert_eq!(seen.pages, Vec::from_iter(0..1000));
    assert_eq!(seen.lost, 0);
    assert!(faults.ring.mapping.head() > 9 * PAGE as u64);
}

#[test]
fn a_full_ring_reports_its_loss_and_goes_on() {
    let mut faults = Faults::new(510);
    let mut seen = Seen::default();
    faults.touch(500);
    faults.drain(&mut seen);
    let kept = seen.pages.len();
    assert!((50..=PAGE / SAMPLE_SIZE).contains(&kept), "{kept}");
    faults.touch(10);
    faults.drain(&mut seen);
    assert_eq!(seen.pages, Vec::from_iter((0..kept).chain(500..510)));
    let mut counted = [0];
    faults.event.read(&mut counted).unwrap();
    assert_eq!([seen.pages.len() as u64 + seen.others + seen.lost], counted);
}

#[test]
fn a_fork_doubles_no_record() {
    std::thread::scope(|scope| {
        let forks = scope.spawn(|| {
            for _ in 0..200 {
                Tracee::spawn(&mut Command::new("true")).unwrap();
            }
        });
        while !forks.is_finished() {
            every_record_survives_wrap_around();
        }
    });
}

#[test]
fn a_malformed_ring_is_emptied() {
    let mut rng = fastrand::Rng::with_seed(1);
    let file = vmm_sys_util::tempfile::TempFile::new().unwrap().into_file();
    file.set_len(2 * PAGE as u64).unwrap();
    let mut ring = RingBuffer::map(&file, 1).unwrap();
    let store = |place: usize, word: u64| {
        file.write_all_at(&word.to_le_bytes(), place as u64)
            .unwrap()
    };
    let mut outcomes = [0; 2];
    for _ in 0..2000 {
        let tail = rng.u64(..) & !7;
        let size = [0, 7, 16, rng.u64(..5000)][rng.usize(..4)];
        let unread = [size, rng.u64(..5000), rng.u64(..)][rng.usize(..3)];
        let place = PAGE + tail as usize % PAGE;
        store(place, size << 48);
        let head = tail.wrapping_add(unread);
        store(offset_of!(perf_event_mmap_page, data_tail), tail);
        store(offset_of!(perf_event_mmap_page, data_head), head);
        let mut bytes = 0;
        let whole = ring.drain(|record| bytes += record.header.size as u64);
        assert!(bytes <= unread && whole == (bytes == unread));
        assert_eq!(ring.mapping.tail(), head);
        outcomes[usize::from(whole)] += 1;
    }
    assert!(outcomes.iter().all(|count| *count > 100), "{outcomes:?}");
}
