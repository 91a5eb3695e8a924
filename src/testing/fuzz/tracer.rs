// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A traced vCPU that may run as forecast, or turn up anywhere.

use std::io;
use std::time::{Duration, Instant};

use crate::counting::exact::{self, Exact};
use crate::counting::kicked::{KickDriver, KickSource};
use crate::counting::{Driver, EventWarnings};
use crate::device::fuzz::spy_on_buffer;
use crate::device::{Device, Profile, Program, Source};
use crate::guest::Vcpu;
use crate::sample::{CounterId, Ring};
use crate::sampling::{RateLimiter, Sampler, Stop};
use crate::spec::models::Model;
use crate::spec::x86::{RFLAGS_RF, RSP};
use crate::testing::input::Input;
use crate::testing::machine::{KERNEL_DATA, SELECTORS, disturb, pointer};
use crate::testing::vcpu::FakeVcpu;
use crate::trace::fuzz::{Processor, idle_program, load};
use crate::trace::{TRACE_TIMEOUT, Watch};
use crate::warnings::Warnings;

const DS: u64 = KERNEL_DATA + 0x400;
const BUFFER: u64 = KERNEL_DATA + 0xa00;

/// A source on which every kick finds a hundred more events.
struct Ticks(u64);

impl Source for Ticks {
    fn configure(&mut self, _: CounterId, _: Option<&Program>) {}

    fn total(&mut self, _: CounterId) -> u64 {
        self.0
    }

    fn overflow_at(&mut self, _: CounterId, _: Option<u64>) {}
}

impl KickSource for Ticks {
    fn entering(&mut self, _: Instant, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn exited(&mut self, _: Instant) {}

    fn kicked(&mut self, _: Ring) -> bool {
        self.0 += 100;
        true
    }

    fn defer(&mut self, _: Duration) {}
}

struct Guest {
    vcpu: FakeVcpu,
    device: Device,
    driver: Box<dyn Driver>,
    watch: Watch,
    now: Instant,
}

impl Guest {
    /// Programs a counter as a profiler might, and empties the PEBS buffer.
    fn profile(&mut self, input: &mut Input) {
        let (counter, period) = (input.below(2), 1 + input.below(100));
        let start = (1 << 48) - period;
        let event = input.choose(&[0xc0, 0x3c, 0xc4, 0x81d0, 0x82d0, 0x412e]);
        let select = 0x50_0000 | input.choose(&[1, 3, 2, 0]) << 16 | event;
        let branches = input.choose(&[0, 0x7f_0005, 0x7f_0007, 0x38_000d]);
        let msrs = [
            (0x600, DS),
            (0x3f1, input.below(4)),
            (0x3f2, input.below(16) | 7 << 24),
            (0x14ce, branches),
            (0x4c1 + counter, start),
            (0x186 + counter, select | input.below(2) << 34),
            (0xc001_0201 + 2 * counter, start),
            (0xc001_0200 + 2 * counter, select),
            (0xc000_010f, input.below(2) << 6),
            (0xc001_1033, input.below(2) << 17 | period),
            (0x1d9, input.below(2) | input.below(2) << 11),
        ];
        for (index, value) in msrs {
            // Each model refuses the registers of the others.
            _ = (self.device).write_msr(index as u32, value, self.driver.source());
        }
        let area = [BUFFER, BUFFER, BUFFER + 0x400, BUFFER + 0x100, start, start];
        _ = (self.vcpu.linear()).write(DS + 0x20, area.map(u64::to_le_bytes).as_flattened());
    }

    /// Puts the vCPU at one of its breakpoints, with a frame that leads back or anywhere else.
    fn jump(&mut self, input: &mut Input) {
        let cpu = &mut self.vcpu.cpu;
        let back = input.maybe(pointer).unwrap_or(cpu.rip);
        let ([a, b, c], [d, e]) = (self.watch.needed, self.watch.wanted);
        cpu.rip = input.choose(&[a, a, b, c, d, e]).unwrap_or(back);
        cpu.ring = if cpu.rip >> 63 == 0 {
            Ring::User
        } else {
            Ring::Kernel
        };
        if cpu.ring == Ring::Kernel && input.bool() {
            let top = KERNEL_DATA + 0xf00;
            let stack = std::mem::replace(&mut cpu.registers.general[RSP], top);
            let frame = [
                back,
                input.choose(&SELECTORS),
                cpu.registers.rflags,
                stack,
                0,
            ];
            // An exception's error code may come first.
            let address = top + 8 * input.below(2);
            _ = (self.vcpu.linear()).write(address, frame.map(u64::to_le_bytes).as_flattened());
        }
    }

    fn stop(&mut self, why: Stop, after: Duration) {
        self.driver.entering(self.now).unwrap();
        self.now += after;
        self.driver.exited(self.now);
        let spy = spy_on_buffer(&self.vcpu, DS);
        self.driver.stopped(why, self.now, &spy, &mut self.device);
        assert!(spy.reads.get() < 200_000);
        self.watch = self.driver.take_watch().unwrap_or(self.watch);
        while self.device.take_pmi().is_some() {}

        let stops = self.watch.needed[0].or(self.watch.data).is_some();
        assert!(stops || !self.watch.block_interrupts);
    }
}

/// Traces any code for the exact source or one that kicks. Returns the samples that the guest got.
pub fn tracer(data: &[u8]) -> u64 {
    let mut input = Input(data);
    let (model, look_ahead) = (input.choose(Model::ALL), !input.one_in(4));
    let limiter = RateLimiter::new(Duration::ZERO, Warnings::default());
    let warnings = EventWarnings::new(Warnings::default(), model.identity().generation());
    let mut guest = Guest {
        vcpu: idle_program(),
        device: Device::new(Profile::new(model.identity(), exact::backing())),
        driver: match input.bool() {
            true => Box::new(Exact::new(
                Sampler::new(None, limiter.only_frequencies()),
                look_ahead,
                warnings,
            )),
            false => Box::new(KickDriver::new(
                Ticks(0),
                Sampler::new(None, limiter),
                look_ahead,
            )),
        },
        watch: Watch::default(),
        now: Instant::now() + Duration::from_secs(1),
    };
    let mut processor = Processor::new();
    load(&mut guest.vcpu, &mut input);
    while !input.is_empty() {
        let mut why = Stop::Kick;
        match input.below(16) {
            0..=7 => {
                let steps = input.choose(&[500, 500, 500, 3, 0]);
                if processor.run(&mut guest.vcpu, &guest.watch, steps) {
                    why = Stop::Breakpoint;
                }
            }
            8..=10 => {
                guest.jump(&mut input);
                why = Stop::Breakpoint;
            }
            11 => {
                guest.profile(&mut input);
                why = Stop::Msr;
            }
            12 => load(&mut guest.vcpu, &mut input),
            13 => disturb(&mut guest.vcpu, &mut input),
            14 => guest.vcpu.cpu.registers.rflags ^= RFLAGS_RF,
            _ => why = input.choose(&[Stop::Breakpoint, Stop::GuestTrap, Stop::Pause]),
        }
        let after = input.choose(&[1, 1, 1, 300, 3000, 30_000]);
        guest.stop(why, Duration::from_micros(after));
    }

    // A vCPU that goes astray gets its interrupts back, and a debugger gets the registers.
    if guest.watch.block_interrupts {
        let astray = 1 << 62 | !guest.watch.needed[0].unwrap_or(0) & 1;
        (guest.vcpu.cpu.cs_base, guest.vcpu.cpu.rip) = (0, astray);
        guest.stop(Stop::Kick, 2 * TRACE_TIMEOUT);
        assert!(!guest.watch.block_interrupts, "{:x?}", guest.watch);
    }
    guest.driver.suspend(&mut guest.device);
    assert_eq!(
        guest.driver.take_watch().unwrap_or(guest.watch),
        Watch::default()
    );
    guest.device.take_tally().samples
}
