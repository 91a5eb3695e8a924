// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The scripted rings of IBS, PEBS and the LBR. Each event is a real `cpu-clock` event, which sends
//! the kicks, with a ring in ordinary memory.
//!
//! Each line of `$SCRIPTED_RECORDS` is `ibs`, `pebs` or `lbr`, a space, and records with semicolons
//! between them. Enabling an event writes its sampler's next line. The first is for the probe, and
//! the others repeat. A record is `NAME=NUMBERS` with commas between, and the numbers are
//! hexadecimal with colons between.
//!
//! | Name | Numbers |
//! |---|---|
//! | `misc`, `ip`, `addr`, `weight`, `source` | That field. It is zero if it is not named. |
//! | `caps`, `raw` | The two parts of an IBS sample. |
//! | `regs` | A value for each bit of the register mask, from bit 0. |
//! | `branches` | From, to and flags of each entry. |
//! | `times` | How often the record comes. |
//! | `lost` | Makes it a report of so many lost records. |

use std::collections::BTreeMap;
use std::env;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard};

use perf_event_open_sys::bindings::*;

use crate::kernel;

/// The type that sysfs has to give `ibs_op`.
const IBS_OP: u32 = 11;
const MEM_LOADS_AUX: u64 = 0x8203;
const PAGE: usize = 4096;
/// The nanoseconds between kicks.
const KICK_PERIOD: u64 = 500_000;

type Record = BTreeMap<String, Vec<u64>>;

struct Event {
    sampler: &'static str,
    attr: perf_event_attr,
    /// The descriptor that enables it.
    leader: c_int,
    /// The address and the length of its mapping.
    ring: Option<(usize, usize)>,
}

#[derive(Default)]
pub(crate) struct Rings {
    /// Each sampler's lines, and how many it has written.
    script: BTreeMap<String, (Vec<Vec<Record>>, usize)>,
    events: BTreeMap<c_int, Event>,
}

fn parse(record: &str) -> Record {
    let field = |field: &str| {
        let (name, numbers) = field.split_once('=').expect("NAME=NUMBERS");
        let number = |digits| u64::from_str_radix(digits, 16).expect("a hexadecimal number");
        (name.to_owned(), numbers.split(':').map(number).collect())
    };
    record.split(',').map(field).collect()
}

pub(crate) fn rings() -> MutexGuard<'static, Rings> {
    static RINGS: LazyLock<Mutex<Rings>> = LazyLock::new(|| {
        let mut rings = Rings::default();
        for line in env::var("SCRIPTED_RECORDS").unwrap_or_default().lines() {
            let (sampler, records) = line.split_once(' ').expect("SAMPLER RECORDS");
            let (lines, _) = rings.script.entry(sampler.to_owned()).or_default();
            lines.push(records.split_terminator(';').map(parse).collect());
        }
        Mutex::new(rings)
    });
    RINGS.lock().unwrap()
}

/// `record` as the kernel writes it for an event with `attr`.
fn encode(record: &Record, attr: &perf_event_attr) -> Vec<u8> {
    let list = |name: &str| record.get(name).map_or(&[][..], Vec::as_slice);
    let one = |name| list(name).first().copied().unwrap_or(0);
    let bytes = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let raw = [
        &[one("caps") << 32 | (4 + 8 * list("raw").len() as u64)],
        list("raw"),
    ];
    let branches = [&[list("branches").len() as u64 / 3], list("branches")];
    let sampled = (0..64).filter(|bit| attr.sample_regs_intr >> bit & 1 != 0);
    let regs = sampled.map(|bit| list("regs").get(bit).copied().unwrap_or(0));
    let fields = [
        (PERF_SAMPLE_IP, vec![one("ip")]),
        (PERF_SAMPLE_ADDR, vec![one("addr")]),
        (PERF_SAMPLE_RAW, raw.concat()),
        (PERF_SAMPLE_BRANCH_STACK, branches.concat()),
        (PERF_SAMPLE_WEIGHT_STRUCT, vec![one("weight")]),
        (PERF_SAMPLE_DATA_SRC, vec![one("source")]),
        (PERF_SAMPLE_REGS_INTR, [2].into_iter().chain(regs).collect()),
    ];
    let known = fields.iter().map(|field| u64::from(field.0)).sum::<u64>();
    assert_eq!(attr.sample_type & !known, 0, "a field has no script");
    let asked = fields
        .into_iter()
        .filter(|f| attr.sample_type & u64::from(f.0) != 0);
    let (kind, body) = match one("lost") {
        0 => (PERF_RECORD_SAMPLE, asked.flat_map(|f| f.1).collect()),
        lost => (PERF_RECORD_LOST, vec![0, lost]),
    };
    let header = (8 + 8 * body.len() as u64) << 48 | one("misc") << 32 | u64::from(kind);
    (bytes(&[&[header], &body[..]].concat())).repeat(one("times").max(1) as usize)
}

impl Event {
    fn write(&self, bytes: &[u8]) {
        let (base, length) = self.ring.expect("a ring");
        let control = base as *mut perf_event_mmap_page;
        // SAFETY: the VMM keeps the mapping until it closes the event.
        let [head, tail] = unsafe {
            [&raw mut (*control).data_head, &raw mut (*control).data_tail]
                .map(|word| AtomicU64::from_ptr(word))
        };
        let (start, capacity) = (head.load(Ordering::Relaxed) as usize, length - PAGE);
        let end = start + bytes.len();
        assert!(end - tail.load(Ordering::Acquire) as usize <= capacity);
        for (position, byte) in (start..).zip(bytes) {
            // SAFETY: as above, and the byte lies within the mapping.
            unsafe { *((base + PAGE + position % capacity) as *mut u8) = *byte };
        }
        head.store(end as u64, Ordering::Release);
    }
}

impl Rings {
    /// Answers a `perf_event_open`, if it is for a scripted sampler.
    pub(crate) fn open(&mut self, attr: perf_event_attr, group: c_int) -> Option<isize> {
        let leads = attr.config == MEM_LOADS_AUX && attr.exclude_host() == 0;
        let sampler = match attr.type_ {
            IBS_OP => "ibs",
            _ if attr.precise_ip() != 0 || leads => "pebs",
            _ if attr.branch_sample_type != 0 => "lbr",
            _ => return None,
        };
        self.script.get(sampler)?;
        assert!(attr.precise_ip() == 0 || attr.exclude_host() == 0);
        let excludes = attr.exclude_host() | attr.exclude_kernel() | attr.exclude_user() != 0;
        if sampler == "ibs" && (excludes || !attr.sample_period.is_multiple_of(16)) {
            return Some(-libc::EINVAL as isize);
        }
        let mut clock = perf_event_attr {
            type_: PERF_TYPE_SOFTWARE,
            size: attr.size,
            config: PERF_COUNT_SW_CPU_CLOCK.into(),
            ..perf_event_attr::default()
        };
        clock.sample_period = if leads { 0 } else { KICK_PERIOD };
        clock.set_disabled(attr.disabled());
        let arguments = [&raw const clock as usize, 0, usize::MAX, group as _, 0];
        // SAFETY: the attributes are live, and the rest are integers.
        let fd = unsafe { kernel(libc::SYS_perf_event_open, arguments) };
        if fd >= 0 && !leads {
            let event = Event {
                sampler,
                attr,
                leader: if group < 0 { fd as c_int } else { group },
                ring: None,
            };
            self.events.insert(fd as c_int, event);
        }
        Some(fd)
    }

    /// Answers an `mmap`, if it is of a scripted ring.
    pub(crate) fn map(&mut self, fd: c_int, length: usize) -> Option<isize> {
        let event = self.events.get_mut(&fd)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let arguments = [0, length, access as _, flags as _, usize::MAX];
        // SAFETY: this makes a new mapping.
        let base = unsafe { kernel(libc::SYS_mmap, arguments) };
        event.ring = Some((base as usize, length));
        Some(base)
    }

    /// Answers an `ioctl`, unless the kernel is to.
    pub(crate) fn control(&mut self, fd: c_int, request: u32) -> Option<isize> {
        let enabled = self.events.values().find(|event| event.leader == fd);
        if let Some(event) = enabled.filter(|_| request == ENABLE) {
            let (lines, written) = self.script.get_mut(event.sampler)?;
            let again = written
                .checked_sub(1)
                .map(|n| 1 + n % (lines.len() - 1).max(1));
            for record in lines.get(again.unwrap_or(0)).into_iter().flatten() {
                event.write(&encode(record, &event.attr));
            }
            *written += 1;
        }
        (request == PERIOD && self.events.contains_key(&fd)).then_some(0)
    }

    pub(crate) fn forget(&mut self, fd: c_int) {
        self.events.remove(&fd);
    }
}
