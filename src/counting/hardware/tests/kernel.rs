// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Real perf events, with `cpu-clock` in place of a counter, and the faults of others.

use std::io;

use super::super::counter::{HostCounter, PerfCounter, Thread};
use super::super::encode::HostEvent;
use super::super::fault::{Fault, Reports};
use super::*;
use crate::sample::Rings;
use crate::sys::Kick;
use crate::warnings::Warnings;

#[test]
fn a_counter_runs_only_while_enabled_and_reads_the_same_on_any_thread() {
    // Two software PMUs, as on a hybrid processor.
    let machine = Machine {
        identity: Model::Spr.identity(),
        pmus: vec![1, 1],
    };
    let event = HostEvent {
        kind: EventKind::Other,
        selector: Selector::default(),
        rings: Rings::USER,
        metrics: 0,
    };
    let thread = Thread::current(Some(Kick::of_this_thread(libc::SIGURG)));
    let mut counter = PerfCounter::open(&machine, &event, thread).unwrap();
    counter.set_period(1 << 40).unwrap();
    assert_eq!(counter.read().unwrap().slots, 0);
    counter.set_enabled(true).unwrap();
    counter.set_enabled(false).unwrap();
    let count = counter.read().unwrap().slots;
    let elsewhere = std::thread::scope(|s| s.spawn(|| counter.read().unwrap()).join().unwrap());
    assert!(count > 0 && elsewhere.slots == count);
    assert_eq!(counter.take_log(), Some(Default::default()));
}

#[test]
fn each_fault_is_counted_every_time_and_logged_once() {
    let mut reports = Reports {
        stats: Default::default(),
        warnings: Warnings::default(),
    };
    for _ in 0..2 {
        let errors = [libc::EACCES, libc::EOPNOTSUPP, libc::EBUSY, libc::EMFILE];
        let errors = errors.map(|errno| Fault::from(io::Error::from_raw_os_error(errno)));
        let others = [Fault::Throttled, Fault::Crowded, Fault::Rationed];
        errors
            .into_iter()
            .chain(others)
            .for_each(|fault| fault.report(&mut reports));
    }
    let f = reports.stats.faults;
    assert_eq!(
        [
            f.denied,
            f.mediated,
            f.lost,
            f.failed,
            f.throttled,
            f.crowded,
            f.rationed
        ],
        [2; 7]
    );
    assert_eq!(reports.warnings.count(), 7);
}
