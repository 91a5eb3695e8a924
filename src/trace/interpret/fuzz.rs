// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hostile code, for the interpreter and the stepper.

use super::Interpreter;
pub use super::commit::fuzz::bursts;
use crate::guest::{Access, Cpu, Vcpu};
use crate::sample::Ring;
use crate::spec::x86::{PAGE_SIZE, RCX};
use crate::testing::input::Input;
use crate::testing::machine::{KERNEL_CODE, USER_CODE, USER_DATA, disturb, machine};
use crate::testing::spy::Spy;
use crate::testing::vcpu::FakeVcpu;
use crate::trace::Watch;
use crate::trace::predict::{Prediction, Predictor};
use crate::trace::step::{Step, Touch};

/// The most steps that one forecast is followed for.
const STEPS: usize = 200;

/// Instructions that random bytes would take long to come to.
const IDIOMS: [&[u8]; 12] = [
    &[0x90],                   // nop
    &[0xeb, 0x00],             // jmp 1f; 1:
    &[0xff, 0xc9, 0x75, 0xfc], // 1: dec ecx; jnz 1b
    &[0x53, 0xe2, 0xfd],       // 1: push rbx; loop 1b
    &[0xb1, 0x20],             // mov cl, 32
    &[0x48, 0x8b, 0x06],       // mov rax, [rsi]
    &[0x48, 0x01, 0x07],       // add [rdi], rax
    &[0x0f, 0x10, 0x06],       // movups xmm0, [rsi]
    &[0x0f, 0x11, 0x07],       // movups [rdi], xmm0
    &[0xf3, 0xa4],             // rep movsb
    &[0x0f, 0x05],             // syscall
    // call 1f; jmp 2f; 1: ret; 2:
    &[0xe8, 2, 0, 0, 0, 0xeb, 1, 0xc3],
];

/// A vCPU whose registers point into its data.
pub(crate) fn idle_program() -> FakeVcpu {
    let mut vcpu = machine();
    vcpu.cpu.registers.general = [USER_DATA + 0x800; 16];
    vcpu.cpu.registers.general[RCX] = 9;
    vcpu
}

/// Puts `vcpu` at the start of new code, in either ring.
pub(crate) fn load(vcpu: &mut FakeVcpu, input: &mut Input) {
    let mut code = Vec::new();
    for _ in 0..input.below(24) {
        let len = input.below(16) as usize;
        code.extend(if input.one_in(4) {
            input.take(len)
        } else {
            input.choose(&IDIOMS)
        });
    }
    let starts = [(USER_CODE, Ring::User), (KERNEL_CODE, Ring::Kernel)];
    let (page, ring) = input.choose(&starts);
    let offset = input.choose(&[0x100, 0x13d, PAGE_SIZE - code.len() as u64]);
    (vcpu.cpu.rip, vcpu.cpu.ring) = (page + offset, ring);
    // This may fault, once the page tables are damaged.
    _ = vcpu.linear().write(page + offset, &code);
}

impl Interpreter {
    /// Gives `cpu` the registers that are known.
    fn update(&self, cpu: &mut Cpu) {
        let registers = &mut cpu.registers;
        for (number, register) in registers.general.iter_mut().enumerate() {
            *register = self.known.full(number).unwrap_or(*register);
        }
        for flag in (0..16).map(|bit| 1 << bit) {
            match self.known.flag(flag) {
                Some(true) => registers.rflags |= flag,
                Some(false) => registers.rflags &= !flag,
                None => {}
            }
        }
        cpu.rip = self.pc;
    }
}

/// Stands in for a processor that drops its stores.
pub(crate) struct Processor(Interpreter);

impl Processor {
    pub(crate) fn new() -> Self {
        Self(Interpreter::new())
    }

    /// Runs one instruction, with its stores. `None` if the interpreter does not.
    pub(crate) fn commit(&mut self, vcpu: &mut FakeVcpu) -> Option<Step> {
        let (interpreter, memory) = (&mut self.0, vcpu.linear());
        interpreter.start(&vcpu.cpu);
        let step = interpreter.step(&memory)?;
        for address in interpreter.touched[1]
            .clone()
            .filter(|_| step.store != Touch::None)
        {
            let byte = &mut [0];
            (interpreter.overlay)
                .read(&memory, address, byte, Access::Read)
                .ok()?;
            memory.write(address, byte).ok()?;
        }
        interpreter.update(&mut vcpu.cpu);
        Some(step)
    }

    /// Runs `vcpu` for at most `steps`, and returns whether `watch` stopped it.
    pub(crate) fn run(&mut self, vcpu: &mut FakeVcpu, watch: &Watch, steps: u64) -> bool {
        let interpreter = &mut self.0;
        interpreter.start(&vcpu.cpu);
        let stopped = (0..steps).map_while(|_| {
            let step = interpreter.step(&vcpu.linear())?;
            let touches = |byte| {
                interpreter
                    .touched()
                    .iter()
                    .any(|range| range.contains(&byte))
            };
            Some(watch.needed.contains(&Some(step.next)) || watch.data.is_some_and(touches))
        });
        let stopped = { stopped }.any(|stopped| stopped);
        interpreter.update(&mut vcpu.cpu);
        stopped
    }
}

/// Forecasts from `vcpu`, which is only to be read, and checks each step.
fn forecast(interpreter: &mut Interpreter, vcpu: &FakeVcpu) -> Vec<Step> {
    let (spy, cpu) = (Spy::new(vcpu, Vec::new()), &vcpu.cpu);
    let may = |access, address| vcpu.linear().translate(address, access, cpu.ring).is_ok();
    let mut steps = Vec::<Step>::new();
    interpreter.start(cpu);
    while steps.len() < STEPS {
        let before = (interpreter.pc, interpreter.known());
        let step = interpreter.step(&spy.linear());
        assert!(spy.reads.take() < 100);
        let Some(step) = step else {
            assert_eq!((interpreter.pc, interpreter.known()), before);
            break;
        };
        let following = step.pc.wrapping_add(step.len.into());
        assert_eq!(step.pc, steps.last().map_or(cpu.rip, |last| last.next));
        assert!(step.taken && step.kind.is_some() || step.next == following);
        assert_eq!([step.ring, step.next_ring], [cpu.ring; 2]);
        // Nothing that the processor would refuse is forecast.
        assert!(may(Access::Execute, step.pc) && may(Access::Execute, following.wrapping_sub(1)));
        for range in interpreter.touched() {
            assert!(may(Access::Read, range.start) && may(Access::Read, range.end - 1));
        }
        assert!(!matches!(step.store, Touch::At(address) if !may(Access::Write, address)));
        steps.push(step);
    }
    steps
}

/// Interprets any code on any machine. Returns the steps that were forecast.
pub fn interpreter(data: &[u8]) -> u64 {
    let (mut input, mut vcpu) = (Input(data), idle_program());
    let (mut warm, mut stepper) = (Interpreter::new(), Predictor::new());
    let mut total = 0;
    while !input.is_empty() {
        if !input.one_in(4) {
            load(&mut vcpu, &mut input);
        }
        while input.one_in(3) {
            disturb(&mut vcpu, &mut input);
        }
        let steps = forecast(&mut warm, &vcpu);
        total += steps.len() as u64;

        // The stepper is a second implementation of the first step.
        let predicted = stepper.predict(&Spy::new(&vcpu, Vec::new()), &vcpu.cpu);
        if let Some(&first) = steps.first() {
            let code = crate::trace::decode(&vcpu.linear(), &vcpu.cpu).map(|i| i.code());
            assert_eq!(Prediction::Step(first), predicted, "{code:?}");
        }
        // Nothing is left over from earlier forecasts.
        if input.one_in(8) {
            let mut cold = Interpreter::new();
            assert_eq!(forecast(&mut cold, &vcpu), steps);
            assert_eq!(cold.known(), warm.known());
        }
        if input.one_in(4) {
            warm.update(&mut vcpu.cpu);
        }
    }
    total
}
