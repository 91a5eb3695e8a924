// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The source's use of host events and of its timer, with a kernel and a clock that are made up.

mod corrections;
mod deferred;
mod migration;

use std::cell::RefCell;
use std::sync::Mutex;

use super::*;
use crate::counting::hardware::pool::{MOST_DESCRIPTORS, OPEN_BURST, OPEN_INTERVAL, PARKING_TIME};

const MS: Duration = Duration::from_millis(1);

#[derive(Default)]
struct State {
    enabled: bool,
    lost: bool,
    count: u64,
    period: u64,
    /// The count at its next overflow.
    next: Option<u64>,
    overflowed: bool,
    calls: u64,
}

struct Fake(Arc<Mutex<State>>);

thread_local! {
    static OPENED: RefCell<Vec<Arc<Mutex<State>>>> = const { RefCell::new(Vec::new()) };
}

/// Applies `visit` to each open event, and sums the results.
fn sum(mut visit: impl FnMut(&mut State) -> u64) -> u64 {
    OPENED.with_borrow(|opened| {
        let open = opened.iter().filter(|state| Arc::strong_count(state) > 1);
        open.map(|state| visit(&mut state.lock().unwrap())).sum()
    })
}

/// Lets each counter see `events`. Returns the host's overflows.
fn count(events: u64) -> u64 {
    sum(|state| {
        state.count += events * u64::from(state.enabled && !state.lost);
        let over = state.next.and_then(|next| state.count.checked_sub(next));
        let overflows = over.map_or(0, |over| 1 + over / state.period);
        state.next = state.next.map(|next| next + overflows * state.period);
        state.overflowed |= overflows != 0;
        overflows
    })
}

impl Fake {
    fn call(&self, change: impl FnOnce(&mut State)) -> io::Result<()> {
        let mut state = self.0.lock().unwrap();
        state.calls += 1;
        change(&mut state);
        Ok(())
    }
}

impl HostCounter for Fake {
    fn open(_: &Machine, _: &HostEvent, _: Thread) -> io::Result<Self> {
        let state = Arc::default();
        OPENED.with_borrow_mut(|opened| opened.push(Arc::clone(&state)));
        Ok(Self(state))
    }

    fn set_enabled(&mut self, enabled: bool) -> io::Result<()> {
        self.call(|state| (state.enabled, state.lost) = (enabled, false))
    }

    fn set_period(&mut self, period: u64) -> io::Result<()> {
        self.call(|state| {
            (state.period, state.next) = (period, Some(state.count + period));
            state.overflowed = false;
        })
    }

    fn read(&mut self) -> Option<Topdown> {
        let state = self.0.lock().unwrap();
        let (slots, metrics) = (state.count, [0; 8]);
        (!state.lost).then_some(Topdown { slots, metrics })
    }

    fn has_overflowed(&self) -> bool {
        self.0.lock().unwrap().overflowed
    }

    fn take_log(&mut self) -> Option<crate::sys::Log> {
        None
    }
}

struct Rig {
    source: Hardware<Fake>,
    now: Instant,
}

fn general(number: u32) -> CounterId {
    CounterId::general(number).unwrap()
}

impl Rig {
    fn new() -> Self {
        Self::on(host(Model::Spr.identity()))
    }

    fn on(host: HostPmu) -> Self {
        let spr = Model::Spr.identity();
        // The signal is ignored, unless a handler is set.
        let kick = Kick::of_this_thread(libc::SIGURG);
        let source = Hardware::new(
            kick,
            Arc::new(host),
            spr,
            "all".parse().unwrap(),
            EventWarnings::of(Model::Spr),
        );
        Self {
            source: source.unwrap(),
            now: Instant::now(),
        }
    }

    fn start(&mut self, id: CounterId, bits: u64, period: u64) {
        (self.source).configure(id, Some(&program(self.source.guest, bits)));
        self.reload(id, period);
    }

    fn reload(&mut self, id: CounterId, period: u64) {
        let total = self.source.total(id);
        self.source.overflow_at(id, Some(total + period));
        self.source.expect_spacing(id, period);
    }

    fn stop(&mut self, id: CounterId) {
        self.source.overflow_at(id, None);
        self.source.configure(id, None);
    }

    /// Runs the guest for `time`, in which each counter sees `events`. Returns the host's overflows.
    fn run(&mut self, time: Duration, events: u64) -> u64 {
        self.source.entering(self.now, false).unwrap();
        let overflows = count(events);
        self.now += time;
        self.source.exited(self.now);
        overflows
    }

    /// How long after an entry now the timer would kick.
    fn timer(&mut self) -> Option<Duration> {
        self.source.entering(self.now, false).unwrap();
        self.source.timer_at.map(|at| at - self.now)
    }
}

#[test]
fn the_host_overflows_just_when_the_guest_does_whatever_it_counted_meanwhile() {
    let mut rig = Rig::new();
    rig.start(general(0), 0xc4, 1_000_000);
    assert_eq!(rig.run(MS, 400_000), 0);
    rig.source.overflow_at(general(0), None);
    rig.run(MS, 7_000);
    rig.reload(general(0), 600_000);
    assert_eq!(rig.run(MS, 599_999), 0);
    assert!(!rig.source.kicked(Ring::User));
    assert_eq!(rig.run(MS, 1), 1);
    assert!(rig.source.kicked(Ring::User));
}

#[test]
fn an_overflow_whose_kick_found_the_counter_stopped_kicks_again() {
    let mut rig = Rig::new();
    rig.start(general(0), 0xc4, 1_000_000);
    rig.run(MS, 1_000_000);
    rig.source.overflow_at(general(0), None);
    assert!(!rig.source.kicked(Ring::Kernel));
    assert_eq!(rig.timer(), None);
    rig.source.overflow_at(general(0), Some(1_000_000));
    assert_eq!(rig.run(MS, SECOND_PERIOD), 1);
    assert!(rig.source.kicked(Ring::User));
}

#[test]
fn an_unserved_overflow_kicks_ever_less_often_but_never_stops() {
    let mut rig = Rig::new();
    rig.start(general(0), 0xc4, 1_000);
    let mut wait = Duration::ZERO;
    assert_eq!(rig.run(MS, 1_000), 1);
    for _ in 0..20 {
        assert!(rig.source.kicked(Ring::Kernel));
        rig.source.defer(Duration::ZERO);
        let next = rig.timer().unwrap();
        assert!(next > wait || next == MOST_BACKOFF);
        wait = next;
        assert_eq!(rig.run(wait, 1_000_000), 0);
        assert!(!rig.source.kicked(Ring::Kernel));
        assert_eq!(rig.run(MS, 1_000), 1);
    }
    rig.source.defer(30 * MS);
    assert_eq!(rig.timer(), Some(30 * MS));
}

#[test]
fn a_period_of_one_rewritten_at_every_exit_does_not_storm_the_host() {
    let mut rig = Rig::new();
    rig.start(general(0), 0xc4, 1);
    let mut overflows = 0;
    // 10 ms.
    for _ in 0..10_000 {
        if rig.run(Duration::from_micros(1), 32) != 0 {
            overflows += 1;
            rig.source.kicked(Ring::User);
        }
        rig.reload(general(0), 1);
    }
    assert!((100..=200).contains(&overflows), "{overflows}");
}

#[test]
fn a_short_period_ends_although_nobody_passes_its_kick_on() {
    let mut rig = Rig::new();
    rig.start(general(0), 0xc4, 100);
    assert_eq!(rig.run(MS, 100), 1);
    rig.source.entering(rig.now, true).unwrap();
    assert_eq!(sum(|state| state.period), ENDLESS);
}

#[test]
fn a_deferred_overflow_waits_for_its_own_event_through_any_other_kick() {
    let mut rig = Rig::new();
    let (rare, other) = (general(0), general(1));
    rig.start(rare, 0xc5, 10);
    assert_eq!(rig.run(MS, 10), 1);
    assert!(rig.source.kicked(Ring::User));
    rig.source.defer(5 * MS);
    rig.run(5 * MS, 3);
    // The timer, and then nine timer ticks at which Linux stops and starts the counter.
    for _ in 0..9 {
        assert!(!rig.source.kicked(Ring::User));
        assert_eq!(rig.run(MS, 1), 0);
        rig.source.overflow_at(rare, None);
        rig.source.entering(rig.now, false).unwrap();
        rig.source.overflow_at(rare, Some(10));
    }
    assert_eq!(rig.run(MS, SHORTEST_PERIOD), 1);
    assert!(rig.source.kicked(Ring::User));
    assert_eq!(rig.source.at_their_events(), CounterSet::of(rare));

    // It stays due, and another counter's kick is not its own.
    rig.start(other, 0xc4, 5);
    rig.source.defer(MS);
    rig.run(MS, 0);
    assert_eq!(rig.run(MS, 5), 1);
    assert!(rig.source.kicked(Ring::User));
    assert_eq!(rig.source.at_their_events(), CounterSet::of(other));
}

#[test]
fn a_kick_that_a_trace_has_swallowed_starts_no_sample_later() {
    let mut rig = Rig::new();
    rig.start(general(0), 0xc4, 1_000_000);
    rig.source.entering(rig.now, true).unwrap();
    assert_eq!(count(1_000_000), 1);
    rig.source.exited(rig.now);
    rig.run(MS, 0);
    assert!(!rig.source.kicked(Ring::User));
}

#[test]
fn a_context_switch_of_counting_events_costs_no_system_call() {
    let mut rig = Rig::new();
    for round in 0..100 {
        let ids = [general(round % 2), general(1 - round % 2)];
        rig.start(ids[0], 0xc4, ENDLESS);
        rig.start(ids[1], 0xc5, ENDLESS);
        rig.run(MS, 10);
        assert_eq!(ids.map(|id| rig.source.total(id)), [10, 10]);
        ids.into_iter().for_each(|id| rig.stop(id));
        rig.run(MS, 999);
    }
    assert_eq!(rig.source.take_stats().host_events, 2);
    // Each was enabled once.
    assert_eq!(sum(|state| state.calls), 2);

    let wait = rig.timer().unwrap();
    assert!(wait <= PARKING_TIME);
    rig.run(PARKING_TIME, 0);
    rig.source.kicked(Ring::Kernel);
    assert_eq!(sum(|_| 1), 0);
}

#[test]
fn a_guest_that_makes_up_events_gets_few_descriptors_and_few_opens() {
    let mut rig = Rig::new();
    let started = rig.now;
    for round in 0..5_000 {
        rig.start(
            general(round % 8),
            u64::from(round) << 8 & 0xff00 | 0xa6,
            ENDLESS,
        );
        rig.run(Duration::from_micros(100), 1);
        assert!(sum(|_| 1) <= MOST_DESCRIPTORS as u64);
        assert!(sum(|state| state.enabled.into()) <= 8);
    }
    let stats = rig.source.take_stats();
    let earned = (rig.now - started).div_duration_f64(OPEN_INTERVAL) as u64;
    assert!((earned..=earned + u64::from(OPEN_BURST)).contains(&stats.host_events));
    assert_ne!(stats.faults.rationed, 0);
    // Those that had to wait start in the end.
    rig.run(RETRY, 0);
    rig.run(MS, 5);
    assert!((0..8).all(|number| rig.source.total(general(number)) >= 5));
}

#[test]
fn an_event_that_does_not_fit_waits_for_one_to_go() {
    let mut rig = Rig::new();
    // These need one of the first four counters.
    (0..5).for_each(|n| rig.start(general(n), 0xd1 | 0x100 << n, ENDLESS));
    rig.run(MS, 10);
    assert_eq!([3, 4].map(|n| rig.source.total(general(n))), [10, 0]);
    assert_eq!(rig.source.take_stats().faults.crowded, 1);
    rig.stop(general(0));
    let wait = rig.timer().unwrap();
    rig.run(wait, 10);
    rig.run(MS, 10);
    assert_eq!(rig.source.total(general(4)), 10);
    assert_eq!(sum(|state| state.enabled.into()), 4);
}

#[test]
fn a_counter_lost_while_parked_brings_none_of_its_old_events_back() {
    let mut rig = Rig::new();
    rig.start(general(0), 0xc4, ENDLESS);
    rig.stop(general(0));
    rig.run(MS, 500);
    sum(|state| std::mem::replace(&mut state.lost, true).into());
    rig.start(general(0), 0xc4, ENDLESS);
    rig.run(MS, 10);
    assert_eq!(rig.source.total(general(0)), 10);
    assert_eq!(rig.source.take_stats().faults.lost, 1);
}

#[test]
fn sampled_slots_are_polled_as_their_group_has_no_period() {
    let mut rig = Rig::new();
    rig.start(CounterId::fixed(3).unwrap(), 0x400, 1_000_000);
    assert_eq!(rig.timer(), Some(POLL));
    assert_eq!(rig.run(POLL, 1_000_000), 0);
    assert!(rig.source.kicked(Ring::User));
}
