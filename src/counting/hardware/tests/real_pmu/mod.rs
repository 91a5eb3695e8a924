// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The source against Linux's own driver for a PMU: that of a guest under `exact`, or a real one.
//!
//! A [`StandIn`] takes the vCPU's place. The tests need root, and those called `intel` or `slots`
//! need a processor that has that. `docs/hosts.md` says how to run them.

mod counts;
mod overflows;
mod pressure;
mod scheduling;

use std::fs;
use std::sync::OnceLock;

use super::*;
use crate::spec::event::BranchClass::*;
use crate::spec::event::EventKind::*;
use crate::stats::Faults;
use crate::testing::stand_in::{CODE, DATA, Exit, StandIn, pin};

const WATCHDOG: &str = "/proc/sys/kernel/nmi_watchdog";

const LAP: Lap = Lap::new(Loop::Plain, 20_000);

/// A Sapphire Rapids guest's encodings of instructions and of all branches.
const INSTRUCTIONS: u64 = 0xc0;
const BRANCHES: u64 = 0xc4;

/// Whether `count` is `known`. Silicon adds a few events for each interrupt, and `exact` none.
fn is_right(count: u64, known: u64) -> bool {
    let exact = std::env::var_os("VM_PMU_EXACT").is_some();
    count.abs_diff(known) <= u64::from(!exact) * (known / 100 + 100)
}

fn general(number: usize) -> CounterId {
    CounterId::general(number as u32).unwrap()
}

/// A file of `/proc` or `/sys` that has been changed, and what it held.
struct Setting(&'static str, String);

impl Setting {
    fn change(file: &'static str, value: impl ToString) -> Self {
        let former = Self(file, fs::read_to_string(file).unwrap());
        fs::write(file, value.to_string()).unwrap_or_else(|error| panic!("{file}: {error}"));
        former
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        // A test that has failed is not to be hidden by this.
        let _ = fs::write(self.0, &self.1);
    }
}

/// The source of a Sapphire Rapids guest with the default policy, whatever the host is.
struct Rig {
    source: Hardware,
    /// Put back while `guest` still keeps other tests out.
    _watchdog: Setting,
    guest: StandIn,
    /// It moves only when a test says so, as the machine may be slow.
    now: Instant,
    /// What each counter in use counts.
    kinds: Vec<(CounterId, EventKind)>,
}

impl Rig {
    fn new() -> Self {
        static HOST: OnceLock<HostPmu> = OnceLock::new();
        let mut guest = StandIn::new();
        let off = Setting::change(WATCHDOG, 0);
        let host = HOST.get_or_init(|| HostPmu::probe(&mut guest).unwrap());
        pin(guest.tracee.pid(), 0);
        Self {
            source: Self::source(host.clone(), Self::thread(&guest)),
            _watchdog: off,
            guest,
            now: Instant::now(),
            kinds: Vec::new(),
        }
    }

    fn thread(guest: &StandIn) -> Thread {
        Thread::standing_in(guest.tracee.pid(), Some(guest.kick()))
    }

    /// Closes every event, and probes again. If that fails, the former findings stay.
    fn probe_again(&mut self) -> Result<(), Unusable> {
        self.restart(self.host().clone());
        HostPmu::probe(&mut self.guest).map(|host| self.restart(host))
    }

    fn restart(&mut self, host: HostPmu) {
        self.source = Self::source(host, Self::thread(&self.guest));
        self.now = self.source.now;
        self.kinds.clear();
    }

    /// Its timer kicks the calling thread, which ignores that.
    fn source(host: HostPmu, thread: Thread) -> Hardware {
        let (host, spr) = (Arc::new(host), Model::Spr);
        let (kick, warnings) = (Kick::of_this_thread(libc::SIGURG), EventWarnings::of(spr));
        let policy = EventPolicy::default();
        let source = Hardware::new(kick, host.clone(), spr.identity(), policy, warnings);
        let mut source = source.unwrap();
        source.pool = Pool::new(host, thread, source.warnings.log.clone(), source.now);
        source
    }

    fn host(&self) -> &HostPmu {
        &self.source.pool.host
    }

    fn count_in(&mut self, id: CounterId, bits: u64, rings: Rings) {
        let program = program(self.source.guest, bits);
        self.source
            .configure(id, Some(&Program { rings, ..program }));
        self.kinds.retain(|used| used.0 != id);
        self.kinds.push((id, program.event.kind));
    }

    fn count(&mut self, id: CounterId, bits: u64) {
        self.count_in(id, bits, Rings::USER);
    }

    /// Counts branches on `number` general counters, and instructions on the fixed one.
    fn fill(&mut self, number: u8) {
        self.count(CounterId::fixed(0).unwrap(), 0x100);
        (0..number.into()).for_each(|number| self.count(general(number), BRANCHES));
    }

    /// Runs the guest up to its next exit, and serves that as the adapter does.
    fn enter(&mut self) -> Exit {
        self.source.entering(self.now, false).unwrap();
        let exit = self.guest.resume();
        self.source.exited(self.now);
        if exit == Exit::Rdpmc {
            self.source.emulated(Emulated::Rdpmc(Ring::User));
        }
        exit
    }

    /// Runs `lap`, and returns what it has added to each counter in use.
    fn run(&mut self, lap: Lap) -> Vec<u64> {
        let totals =
            |rig: &mut Self| Vec::from_iter(rig.kinds.iter().map(|k| rig.source.total(k.0)));
        let before = totals(self);
        self.guest.start(lap, CODE[0], DATA[0]);
        while self.enter() != Exit::Out {}
        Vec::from_iter(totals(self).iter().zip(before).map(|(a, b)| a - b))
    }

    fn faults(&mut self) -> Faults {
        self.source.take_stats().faults
    }

    /// Runs a lap, and returns the number of counters that came out too low, and the faults that
    /// were declared. It fails if a count is too high, or a loss is silent.
    #[track_caller]
    fn losses(&mut self) -> (usize, Faults) {
        let (counts, faults) = (self.run(LAP), self.faults());
        println!("{counts:?}");
        let mut losses = 0;
        for (count, (_, kind)) in counts.into_iter().zip(&self.kinds) {
            let known = LAP.retires(*kind).unwrap();
            if !is_right(count, known) {
                assert!(count < known, "{kind:?}: {count} of {known}");
                assert_ne!(faults, Faults::default(), "{kind:?}: {count} of {known}");
                losses += 1;
            }
        }
        (losses, faults)
    }

    #[track_caller]
    fn assert_all_right(&mut self) {
        assert_eq!(self.losses(), (0, Faults::default()));
    }

    /// Lets the time pass after which the source asks again for what it lacks.
    fn retry(&mut self) {
        self.now += RETRY;
        self.source.exited(self.now);
        self.source.kicked(Ring::User);
        self.source.entering(self.now, false).unwrap();
    }
}
