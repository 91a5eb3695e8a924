// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The scripted counters. Each is a real `cpu-clock` event that is enabled only during `KVM_RUN`,
//! so every event counts the guest's nanoseconds, in both rings. Those of the probe read as its
//! known guest would have them.
//!
//! They stand in for what no guest of ours can: counting a vCPU, top-down metrics, and a newer
//! kernel. `$SCRIPTED_HOST` holds words with commas between them:
//!
//! | Word | Effect |
//! |---|---|
//! | `metrics=0` | Top-down metrics open and count nothing, as on a kernel that predates them. |
//! | `instructions=0` | After the probe, the host counts no instruction. |
//! | `vmrun=1` | In the probe, each entry to the guest is an instruction of ring 0, as on AMD. |
//! | `order=N` | As if the guest had given that order. |
//!
//! The guest scripts the rest by writing a byte to a port: see `workloads/scripted.c`.

use std::collections::BTreeMap;
use std::env;
use std::ffi::c_int;
use std::sync::{LazyLock, Mutex, MutexGuard};

use perf_event_open_sys::bindings::{
    DISABLE, ENABLE, PERF_COUNT_SW_CPU_CLOCK, PERF_COUNT_SW_DUMMY, PERF_TYPE_RAW,
    PERF_TYPE_SOFTWARE, PERIOD, perf_event_attr,
};

use crate::kernel;

const ORDER_PORT: u16 = 0xe8;
const START_MEDIATED_VM: u64 = 1;
const RUN_OUT_OF_FILES: u64 = 2;

/// A write is one unit of work, with the mix of slots that the byte selects.
const WORK_PORT: u16 = 0xe9;
/// A unit is 255 times this many slots. Besides, each run of the vCPU retires one.
const SLOTS_PER_SHARE: u64 = 1_000_000;
/// Shares of 255, in the order of the bytes of PERF_METRICS.
const MIXES: [[u64; 8]; 2] = [
    [102, 17, 51, 85, 34, 11, 40, 68],
    [17, 136, 85, 17, 5, 119, 20, 9],
];

/// A real counter stops at the exit that its overflow causes. The clock runs on in the host's kernel,
/// where an emulated processor would do nothing but serve a shorter period.
const SHORTEST_PERIOD: u64 = 1_000_000;

const SLOTS: u64 = 0x0400;
const INSTRUCTIONS: u64 = 0x00c0;

/// An event that leads a group, perhaps of one.
#[derive(Default)]
struct Event {
    config: u64,
    thread: c_int,
    enabled: bool,
    kernel_too: bool,
    /// Its count, if it is the probe's.
    probed: Option<u64>,
    /// Each member's number as a metric, and its count.
    metrics: Vec<(usize, u64)>,
    slots: u64,
}

impl Event {
    /// Its events in the probe's lap that ends with a write to `port`.
    fn in_lap(&self, port: u16, vmrun: u64) -> u64 {
        const TRAPS: u64 = 8;
        match (port, self.config) {
            (0x80, INSTRUCTIONS) => 9000,
            (0x80, 0xc2 | 0xc4) => 5000,
            (0x80, 0x11c4) => 3000,
            (0x80 | 0x81, _) => 2000,
            (0x82, INSTRUCTIONS) if self.kernel_too => 3 * TRAPS + vmrun * (TRAPS + 1),
            _ => 0,
        }
    }
}

pub(crate) struct Pmu {
    script: BTreeMap<String, u64>,
    events: BTreeMap<c_int, Event>,
}

pub(crate) fn pmu() -> MutexGuard<'static, Pmu> {
    static PMU: LazyLock<Mutex<Pmu>> = LazyLock::new(|| {
        let script = env::var("SCRIPTED_HOST").unwrap_or_default();
        let word = |word: &str| {
            let (name, value) = word.split_once('=').expect("NAME=NUMBER");
            (name.to_owned(), value.parse().expect("NAME=NUMBER"))
        };
        Mutex::new(Pmu {
            script: script.split_terminator(',').map(word).collect(),
            events: BTreeMap::new(),
        })
    });
    PMU.lock().unwrap()
}

pub(crate) fn is_core_event(attr: &perf_event_attr) -> bool {
    attr.type_ == PERF_TYPE_RAW
}

fn this_thread() -> c_int {
    fn ask() -> c_int {
        // SAFETY: gettid takes no argument and cannot fail.
        unsafe { libc::gettid() }
    }
    thread_local!(static ID: c_int = ask());
    ID.with(|id| *id)
}

impl Pmu {
    fn setting(&self, name: &str, default: u64) -> u64 {
        self.script.get(name).copied().unwrap_or(default)
    }

    fn refusal(&self, attr: &perf_event_attr) -> Option<c_int> {
        match self.setting("order", 0) {
            START_MEDIATED_VM => Some(libc::EOPNOTSUPP),
            RUN_OUT_OF_FILES => Some(libc::EMFILE),
            // A real kernel would open these, and count the VMM or nothing.
            _ if attr.exclude_host() == 0 || attr.precise_ip() != 0 => Some(libc::EINVAL),
            _ => None,
        }
    }

    pub(crate) fn open(
        &mut self,
        mut attr: perf_event_attr,
        thread: c_int,
        group: c_int,
        flags: usize,
    ) -> isize {
        if let Some(error) = self.refusal(&attr) {
            return -error as isize;
        }
        let config = attr.config;
        let metric = (0..8).find(|metric| config == 0x8000 + 0x100 * *metric as u64);
        // SAFETY: both fields of the union are integers.
        let samples = unsafe { attr.__bindgen_anon_1.sample_period } != 0;
        let under_slots = self.events.get(&group).is_some_and(|e| e.config == SLOTS);
        if metric.is_some() != under_slots || samples && (under_slots || config == SLOTS) {
            return -libc::EINVAL as isize;
        }
        // The probe names no thread.
        let probed = (thread == 0).then_some(0);
        let kernel_too = attr.exclude_kernel() == 0;
        let still = config == INSTRUCTIONS && self.setting("instructions", 1) == 0;
        attr.type_ = PERF_TYPE_SOFTWARE;
        attr.config = match still && probed.is_none() {
            true => PERF_COUNT_SW_DUMMY.into(),
            false => PERF_COUNT_SW_CPU_CLOCK.into(),
        };
        // The clock takes the guest for the host's kernel.
        attr.set_exclude_kernel(0);
        attr.set_exclude_user(0);
        let (attr, any_cpu) = (&raw const attr as usize, usize::MAX);
        let arguments = [attr, thread as _, any_cpu, group as _, flags];
        // SAFETY: the attributes are live, and the rest are integers.
        let fd = unsafe { kernel(libc::SYS_perf_event_open, arguments) };
        match (fd, self.events.get_mut(&group)) {
            (..0, _) => {}
            (_, Some(leader)) => leader.metrics.extend(metric.map(|metric| (metric, 0))),
            (_, None) => {
                let event = Event {
                    config,
                    kernel_too,
                    probed,
                    thread: if thread == 0 { this_thread() } else { thread },
                    ..Event::default()
                };
                self.events.insert(fd as c_int, event);
            }
        }
        fd
    }

    pub(crate) fn forget(&mut self, fd: c_int) {
        self.events.remove(&fd);
    }

    fn counting(&mut self, thread: c_int) -> impl Iterator<Item = (&c_int, &mut Event)> {
        let events = self.events.iter_mut();
        events.filter(move |(_, event)| event.thread == thread && event.enabled)
    }

    /// Answers an `ioctl`, unless the kernel is to.
    pub(crate) fn control(&mut self, fd: c_int, request: u32, argument: usize) -> Option<isize> {
        if let Some(event) = self.events.get(&fd).filter(|_| request == PERIOD) {
            // The probe's laps are short.
            let shortest = SHORTEST_PERIOD / event.probed.map_or(1, |_| 5);
            // SAFETY: the request takes a pointer to a period, from the VMM and from us.
            return Some(unsafe {
                let period = shortest.max(*(argument as *const u64));
                let period = &raw const period as usize;
                kernel(libc::SYS_ioctl, [fd as _, request as _, period])
            });
        }
        let switches = matches!(request, ENABLE | DISABLE);
        self.events.get_mut(&fd).filter(|_| switches)?.enabled = request == ENABLE;
        Some(0)
    }

    /// What a `read` gives in place of the kernel's answer.
    pub(crate) fn reading(&self, fd: c_int) -> Option<Vec<u64>> {
        let event = self.events.get(&fd)?;
        if event.config != SLOTS {
            return event.probed.map(|count| vec![count]);
        }
        let known = self.setting("metrics", 1);
        let mut words = vec![1 + event.metrics.len() as u64, event.slots];
        words.extend(event.metrics.iter().map(|metric| metric.1 * known));
        Some(words)
    }

    fn switch(&mut self, request: u32) {
        for (fd, _) in self.counting(this_thread()) {
            // SAFETY: both requests take an integer of flags.
            unsafe { kernel(libc::SYS_ioctl, [*fd as _, request as _, 0]) };
        }
    }

    pub(crate) fn enter_guest(&mut self) {
        self.switch(ENABLE);
    }

    pub(crate) fn leave_guest(&mut self, port_write: Option<(u16, u8)>) {
        self.switch(DISABLE);
        let mut slots = [0; 8];
        match port_write {
            Some((WORK_PORT, mix)) => slots = MIXES[mix as usize].map(|n| n * SLOTS_PER_SHARE),
            Some((ORDER_PORT, order)) => drop(self.script.insert("order".into(), order.into())),
            _ => slots[0] = 1,
        }
        let vmrun = self.setting("vmrun", 0);
        for (_, event) in self.counting(this_thread()) {
            if let (Some(count), Some((port, _))) = (event.probed, port_write) {
                slots[0] = event.in_lap(port, vmrun);
                event.probed = Some(count + slots[0]);
            }
            event.slots += slots[..4].iter().sum::<u64>();
            (event.metrics.iter_mut()).for_each(|(metric, count)| *count += slots[*metric]);
        }
    }
}
