// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A hostile guest, and hostile saved state.

mod action;

use self::action::{Action, BUFFER, BUFFER_LEN, DS};
use super::counters::MODULUS;
use super::registers::{Control, Register};
use super::{Backing, Device, DeviceState, Feature, Pmi, Profile};
use crate::guest::Vcpu;
use crate::sample::CounterId;
use crate::spec::pebs::{DS_PEBS_INDEX, MAX_RECORD_SIZE};
use crate::spec::x86::PTE_WRITABLE;
use crate::testing::identities::identities;
use crate::testing::input::Input;
use crate::testing::source::FakeSource;
use crate::testing::spy::Spy;
use crate::testing::vcpu::FakeVcpu;

/// Any PMU, on a source that backs any of its features.
fn profile(input: &mut Input) -> Profile {
    let identity = input.choose(&Vec::from_iter(identities()));
    let features = Feature::ALL.iter().copied().filter(|_| !input.one_in(8));
    let backing = Backing {
        features: features.collect(),
        general_counters: 8 - input.below(32).saturating_sub(23) as u8,
    };
    Profile::new(identity, backing)
}

/// `vcpu`, where only the next two records of the DS area at `area`, and its index, may be written.
pub(crate) fn spy_on_buffer(vcpu: &FakeVcpu, area: u64) -> Spy<'_> {
    let pointer = area.wrapping_add(DS_PEBS_INDEX);
    let allowed = vcpu.linear().read_words(pointer).map(|[index, maximum]| {
        let room = maximum.saturating_sub(index);
        vec![(index, room.min(2 * MAX_RECORD_SIZE as u64)), (pointer, 8)]
    });
    Spy::new(vcpu, allowed.unwrap_or_default())
}

struct Guest {
    device: Device,
    source: FakeSource,
    vcpu: FakeVcpu,
}

impl Guest {
    fn new(profile: Profile) -> Self {
        let mut vcpu = FakeVcpu::new();
        for page in [BUFFER + 0x1000, BUFFER, DS] {
            vcpu.map(page, PTE_WRITABLE);
        }
        let buffer = [BUFFER, BUFFER, BUFFER + BUFFER_LEN, BUFFER + 0x200];
        vcpu.poke(DS + 0x20, buffer.map(u64::to_le_bytes).as_flattened());
        Self {
            device: Device::new(profile),
            source: FakeSource::default(),
            vcpu,
        }
    }

    fn state(&mut self) -> DeviceState {
        self.device.state(&mut self.source)
    }

    /// Continues from `state` on a new source, and returns whether the state was accepted.
    fn restore(&mut self, state: &DeviceState) -> bool {
        let mut source = FakeSource::default();
        let Ok(device) = Device::from_state(self.device.profile, state, &mut source) else {
            assert_eq!(source.calls, 0, "a refused state reached the source");
            return false;
        };
        (self.device, self.source) = (device, source);
        true
    }

    fn migrate(&mut self) {
        let state = self.state();
        assert!(self.restore(&state));
        assert_eq!(self.state(), state);
    }

    /// Does `action`, and returns all that the guest learns from it. `None` is a fault.
    fn step(&mut self, action: &Action) -> (Option<u64>, [Option<Pmi>; 2]) {
        let answer = self.act(action);
        let Self { device, source, .. } = self;
        // Where a wrap is noticed decides what is due, so twins must look equally often.
        device.sync(source);
        for id in CounterId::all() {
            let program = device.describe(id).map(|overflow| overflow.program);
            assert_eq!(program, source.programs[id.index()]);
            assert_eq!(source.distance(id).is_some(), device.running().contains(id));
            assert_eq!(source.distance(id) == Some(0), device.due().contains(id));
        }
        let interrupts = [device.take_pmi(), device.take_pmi()];
        assert_eq!(device.take_pmi(), None);
        (answer, interrupts)
    }

    fn act(&mut self, action: &Action) -> Option<u64> {
        let Self {
            device,
            source,
            vcpu,
        } = self;
        match *action {
            Action::Write(index, value) => {
                device.write_msr(index, value, source).ok()?;
                let read = device.read_msr(index, source).unwrap();
                assert!(device.profile.owns_msr(index));
                match device.register(index).unwrap() {
                    Register::Control(Control::IbsOp, _) => {}
                    Register::Control(..) | Register::Branch(..) | Register::RingEntry(..) => {
                        assert_eq!(read, value);
                    }
                    Register::Counter(..) => {
                        assert_eq!((read as u32, read >> 48), (value as u32, 0))
                    }
                    _ => {}
                }
            }
            Action::Read(index) => {
                let value = device.read_msr(index, source).ok()?;
                if let Some(Register::Counter(id, _)) = device.register(index) {
                    let fixed = id.fixed_number().map(|number| 1 << 30 | u32::from(number));
                    let ecx = id.general_number().map(u32::from).or(fixed).unwrap();
                    assert_eq!(device.rdpmc(ecx, source), Ok(value));
                }
                return Some(value);
            }
            Action::Rdpmc(ecx) => return device.rdpmc(ecx, source).ok(),
            Action::Run(events) => self.run(events),
            Action::Serve(events, counters, ref sample) => {
                self.run(events);
                let counters = counters.unwrap_or(self.device.due());
                let spy = spy_on_buffer(&self.vcpu, self.device.controls.ds_area);
                (self.device).overflow(counters, sample.as_deref(), &spy, &mut self.source);
                assert!(spy.reads.get() < 200 && spy.writes.get() <= 4);
            }
            Action::Branch(ref branch) => device.record_branch(branch, source),
            Action::BreakBranches => device.break_branches(),
            // This may fault, once the page tables are damaged.
            Action::Store(address, value) => _ = vcpu.linear().write(address, &value.to_le_bytes()),
            Action::StorePhysical(address, value) => {
                vcpu.physical()
                    .write(address, &value.to_le_bytes())
                    .unwrap();
            }
            Action::Reset => {
                device.reset(source);
                let fresh = Device::new(device.profile).state(&mut FakeSource::default());
                assert_eq!(device.state(source), fresh);
            }
        }
        Some(0)
    }

    /// Checks that the running counters, and no others, advance by `events`.
    fn run(&mut self, events: u64) {
        let Self { device, source, .. } = self;
        let before = Vec::from_iter(CounterId::all().map(|id| device.counters[id].read(source)));
        source.run(events);
        for (id, before) in CounterId::all().zip(before) {
            let counted = if device.running().contains(id) {
                events
            } else {
                0
            };
            assert_eq!(
                device.counters[id].read(source),
                (before + counted) % MODULUS
            );
        }
    }
}

/// Lets a guest do anything to any model. Returns the samples that it got.
///
/// A twin does the same, except that it migrates and leaves out the writes that fault. Neither may
/// make a difference.
pub fn msrs(data: &[u8]) -> u64 {
    let mut input = Input(data);
    let profile = profile(&mut input);
    let (mut staying, mut moving) = (Guest::new(profile), Guest::new(profile));
    let registers = action::registers(&staying.device);
    while !input.is_empty() {
        if input.one_in(64) {
            moving.migrate();
        }
        let action = Action::new(&mut input, &registers);
        match (staying.step(&action), &action) {
            ((None, interrupts), Action::Write(..)) => assert_eq!(interrupts, [None; 2]),
            (learnt, _) => assert_eq!(moving.step(&action), learnt, "{action:x?}"),
        }
    }
    assert_eq!(staying.state(), moving.state());
    staying.device.take_tally().samples
}

/// Lets a guest run between restores of states that `store` has had in its hands. Returns how many
/// were accepted.
#[cfg(feature = "serde")]
pub(crate) fn restore(
    mut input: Input,
    store: impl Fn(DeviceState, &mut Input) -> Option<DeviceState>,
) -> u64 {
    let mut guest = Guest::new(profile(&mut input));
    let registers = action::registers(&guest.device);
    let mut restored = 0;
    while !input.is_empty() {
        if !input.one_in(32) {
            guest.step(&Action::new(&mut input, &registers));
            continue;
        }
        let mut state = guest.state();
        while input.bool() {
            damage(&mut state, &mut input);
        }
        if store(state, &mut input).is_some_and(|state| guest.restore(&state)) {
            restored += 1;
            guest.migrate();
            guest.step(&Action::Run(0));
        }
    }
    restored
}

/// Changes a field, in ways that damage to its bytes would seldom find.
#[cfg(feature = "serde")]
fn damage(state: &mut DeviceState, input: &mut Input) {
    use self::action::value;
    use super::persist::v1::Due;

    let control = input.below(state.controls.len() as u64) as usize;
    let counter = &mut state.counters[input.below(CounterId::COUNT as u64) as usize];
    match input.below(9) {
        0 => state.controls[control].1 = value(input),
        1 => state.controls[control].0 += input.below(4) as u32,
        2 => counter.value = value(input),
        3 => counter.remaining = value(input),
        4 => counter.period = value(input),
        5 => {
            let (overrun, precise) = (value(input), input.bool());
            counter.due = Some(Due { overrun, precise });
        }
        6 => state.status_flags = value(input),
        7 => state.branches.resize(input.below(40) as usize, [1; 3]),
        _ => state.general_counters = input.below(10) as u8,
    }
}
