// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs every instruction form that the interpreter accepts on it, and on this machine's CPU.

use std::array::from_fn;
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use fastrand::Rng;
use iced_x86::{Code, Decoder, DecoderOptions, Instruction, InstructionInfoFactory, Register};

use super::super::Interpreter;
use super::super::alu::{Flags, STATUS};
use super::super::compile::Compiler;
use super::super::op::{Action, Op};
use super::super::overlay::LINE;
use super::super::ymm::Vector;
use crate::guest::{Access, Physical, Vcpu};
use crate::sample::{Registers, Ring};
use crate::spec::x86::{RCX, RFLAGS_DF, RFLAGS_IF};
use crate::testing::tracee::Tracee;
use crate::trace::predict::{Prediction, Predictor};

const CODE: Range<u64> = 0x10_0000..0x10_1000;
/// Two pages, with a read-only one after them and a hole after that.
const DATA: Range<u64> = 0x10_1000..0x10_3000;
const GS_BASE: u64 = 0x1_0000;
/// The cases for a form with semantics, and for one whose outputs are only forgotten.
const CASES: [usize; 2] = [40, 3];

/// Mostly the values at which arithmetic has its edges.
fn value(rng: &mut Rng) -> u64 {
    let near = rng.i64(-2..=2).cast_unsigned();
    match rng.u8(..8) {
        0 | 1 => near,
        2 => (1u64 << [7, 8, 15, 16, 31, 32, 63][rng.usize(..7)]).wrapping_add(near),
        3 => rng.u64(..70),
        4 => rng.u64(..) >> rng.u8(..64),
        5 => double(rng),
        _ => rng.u64(..),
    }
}

/// A double on which arithmetic is often exact.
fn double(rng: &mut Rng) -> u64 {
    (rng.i32(-3..=3) as f64 * [1.0, 0.5, 1e9, 4e15][rng.usize(..4)]).to_bits()
}

/// Text from so few letters that strings often match.
fn text(rng: &mut Rng) -> u64 {
    u64::from_le_bytes(from_fn(|_| b"aaaaaaaaaabbbbc\x90\0"[rng.usize(..17)]))
}

fn fill(rng: &mut Rng, bytes: &mut [u8], word: fn(&mut Rng) -> u64) {
    for bytes in bytes.chunks_exact_mut(8) {
        bytes.copy_from_slice(&word(rng).to_le_bytes());
    }
}

fn random_code(rng: &mut Rng) -> Vec<u8> {
    let mut code = Vec::with_capacity(32);
    code.extend([0x65, 0x67].into_iter().filter(|_| rng.u8(..10) == 0));
    let map = rng.u8(..4);
    match rng.u8(..5) {
        0 => code.extend([0xc4, rng.u8(..) & 0xe0 | map, rng.u8(..)]),
        // Most VEX instructions with one source demand that the other be all ones.
        1 => code.extend([0xc4, rng.u8(..) & 0xe0 | map, rng.u8(..) | 0x78]),
        _ => {
            code.extend([0x66].into_iter().filter(|_| rng.u8(..3) == 0));
            code.extend([0xf2, 0xf3].get(rng.usize(..5)));
            code.extend(rng.bool().then(|| rng.u8(0x40..0x50)));
            code.extend([&[][..], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]][usize::from(map)]);
        }
    }
    code.extend([rng.u8(..), rng.u8(..) | [0, 0, 0xc0][rng.usize(..3)]]);
    code.extend(
        [value(rng), value(rng)]
            .map(u64::to_le_bytes)
            .as_flattened(),
    );
    code
}

/// Encodings of each form, which is an opcode with or without memory, and with or without REP.
fn forms(rng: &mut Rng) -> BTreeMap<(Code, bool, bool), Vec<Vec<u8>>> {
    let (mut compiler, mut forms) = (Compiler::new(), BTreeMap::<_, Vec<_>>::new());
    for _ in 0..6_000_000 {
        let mut code = random_code(rng);
        let Some(op) = compiler
            .compile(&code, 0)
            .filter(|op| op.action != Action::Stop)
        else {
            continue;
        };
        code.truncate(op.len.into());
        let instruction = Decoder::new(64, &code, DecoderOptions::NONE).decode();
        let repeats = instruction.is_string_instruction()
            && (instruction.has_rep_prefix() || instruction.has_repne_prefix());
        let form = (
            instruction.code(),
            op.load.size + op.store.size > 0,
            repeats,
        );
        let cases = forms.entry(form).or_default();
        if cases.len() < CASES[usize::from(is_opaque(&op))] {
            cases.push(code);
        }
    }
    forms
}

fn is_opaque(op: &Op) -> bool {
    matches!(op.action, Action::Opaque { .. })
}

/// Changes `registers`, or else the displacement, so that each memory operand is near `target`.
fn aim(rng: &mut Rng, code: &mut [u8], pc: u64, registers: &mut Registers, target: u64) {
    let mut decoder = Decoder::with_ip(64, code, pc, DecoderOptions::NONE);
    let instruction = decoder.decode();
    let offsets = decoder.get_constant_offsets(&instruction);
    let general = &mut registers.general;
    let number = |register: Register| register.full_register().number();
    for used in InstructionInfoFactory::new()
        .info(&instruction)
        .used_memory()
    {
        if used.index().is_gpr() && !used.base().is_gpr() {
            general[number(used.index())] = rng.u64(..1000);
        }
        let address = used.virtual_address(0, |register, _, _| match register {
            Register::GS => Some(GS_BASE),
            _ if register.is_gpr() => Some(general[number(register)]),
            _ => Some(0),
        });
        let wanted = (target + rng.u64(..96)) & ![0, 7, 31][rng.usize(..3)];
        let error = wanted.wrapping_sub(address.unwrap());
        if used.base().is_gpr() {
            general[number(used.base())] = general[number(used.base())].wrapping_add(error);
        } else {
            let field = &mut code[offsets.displacement_offset()..][..offsets.displacement_size()];
            let old = field
                .iter()
                .rfold(0, |all, byte| all << 8 | u64::from(*byte));
            field.copy_from_slice(&old.wrapping_add(error).to_le_bytes()[..field.len()]);
        }
    }
}

struct Bench {
    rng: Rng,
    tracee: Tracee,
    xsave: Vec<u8>,
    interpreter: Interpreter,
    predictor: Predictor,
}

impl Bench {
    /// Gives the process and the interpreter `code`, and the same random state. Returns whether
    /// the interpreter knows all of it.
    fn prepare(&mut self, code: &mut [u8], repeats: bool) -> bool {
        let Self {
            rng,
            tracee,
            interpreter,
            ..
        } = self;
        let pc = CODE.start + rng.u64(..2 * LINE as u64);
        let mut registers = Registers {
            general: from_fn(|_| value(rng)),
            rflags: rng.u64(..) & (STATUS | RFLAGS_DF) | RFLAGS_IF | 2,
        };
        if repeats {
            registers.general[RCX] = rng.u64(..12);
        }
        // Astride two good pages, or now and then the read-only one or the hole.
        let edge = DATA.start + 0x1000 * [2, 3].get(rng.usize(..16)).unwrap_or(&1);
        aim(rng, code, pc, &mut registers, edge - 64);
        let word = [value, value, value, text, text, double][rng.usize(..6)];
        let (mut data, mut ymm) = ([0; 256], [[0; 32]; 16]);
        fill(rng, &mut data, word);
        fill(rng, ymm.as_flattened_mut(), word);
        tracee.write(DATA.start + 0x1000 - 128, &data).unwrap();
        tracee.write(pc, code).unwrap();
        tracee.set(pc, &registers, GS_BASE);
        tracee.set_ymm(self.xsave.clone(), &ymm);

        interpreter.start(tracee.cpu());
        interpreter.vectors = ymm.map(|bytes| Vector { bytes, unknown: 0 });
        if rng.u8(..4) != 0 {
            return true;
        }
        for number in 0..16 {
            if rng.u8(..3) == 0 {
                interpreter.known.set_full(number, None);
            }
            let (vector, byte) = (&mut interpreter.vectors[number], rng.usize(..32));
            (vector.bytes[byte], vector.unknown) = (!vector.bytes[byte], 1 << byte);
        }
        (interpreter.known).set_flags(Flags::unknown(rng.u64(..) & STATUS));
        let (address, memory) = (edge - 64 + rng.u64(..96), tracee.linear());
        let _ = interpreter
            .overlay
            .write(&memory, address, &[0x55; 8], u64::MAX);
        false
    }

    fn real_data(&self) -> Vec<u8> {
        let mut bytes = vec![0; (DATA.end - DATA.start) as usize];
        (self
            .tracee
            .linear()
            .read(DATA.start, &mut bytes, Ring::User))
        .unwrap();
        bytes
    }

    fn interpreted_data(&mut self) -> Vec<Option<u8>> {
        let (memory, overlay) = (self.tracee.linear(), &mut self.interpreter.overlay);
        let line = |address| {
            let mut bytes = [0; LINE];
            let unknown = (overlay.read(&memory, address, &mut bytes, Access::Read)).unwrap();
            from_fn::<_, LINE, _>(|index| (unknown >> index & 1 == 0).then_some(bytes[index]))
        };
        DATA.step_by(LINE).flat_map(line).collect()
    }

    /// Returns whether the results were compared, or `None` if this CPU lacks the instruction.
    fn check(&mut self, code: &mut [u8], repeats: bool, op: &Op) -> Option<bool> {
        let knows_all = self.prepare(code, repeats);
        let instruction: Instruction = Decoder::new(64, code, DecoderOptions::NONE).decode();
        let cpu = *self.tracee.cpu();
        let case = format!(
            "{:?} {code:02x?} from {:x?}",
            instruction.code(),
            cpu.registers
        );
        let state = |bench: &mut Self| {
            let data = bench.interpreted_data();
            (bench.interpreter.known(), bench.interpreter.vectors, data)
        };
        let (before, real_before) = (state(self), self.real_data());
        let prediction = self.predictor.predict(&self.tracee, &cpu);
        let step = self.interpreter.step(&self.tracee.linear());
        let after = state(self);
        let retired = match self.tracee.step(repeats).unwrap() {
            libc::SIGILL => return None,
            signal => signal == libc::SIGTRAP,
        };
        let Some(step) = step else {
            assert!(before == after, "{case}: a stop changed the state");
            // A masked access may retire on a bad page, and a bit's offset may lead anywhere.
            let may_stop = is_opaque(op) || matches!(op.action, Action::BitTest(_));
            assert!(!(retired && knows_all) || may_stop, "{case}: stopped");
            return Some(false);
        };
        assert!(retired, "{case}: the CPU faulted");
        assert_eq!(Prediction::Step(step), prediction, "{case}");

        let ((known, vectors, data), real) = (after, self.tracee.cpu());
        assert_eq!(step.next, real.rip, "{case}");
        assert!(
            known.agrees(&real.registers),
            "{case}: {known:x?}, not {:x?}",
            real.registers
        );
        for (ours, theirs) in vectors.iter().zip(self.tracee.ymm()) {
            let agrees =
                |byte: usize| ours.unknown >> byte & 1 != 0 || ours.bytes[byte] == theirs[byte];
            assert!((0..32).all(agrees), "{case}: {ours:x?}, not {theirs:x?}");
        }
        let touched = self.interpreter.touched();
        for (((address, ours), old), new) in DATA.zip(data).zip(real_before).zip(self.real_data()) {
            assert!(ours.is_none_or(|ours| ours == new), "{case}: {address:#x}");
            let listed = || touched.iter().any(|range| range.contains(&address));
            assert!(
                old == new || listed(),
                "{case}: {address:#x} is not in {touched:x?}"
            );
        }
        let knows_result = (0..16).all(|number| known.full(number).is_some())
            && vectors.iter().all(|vector| vector.unknown == 0);
        Some(knows_result || is_opaque(op))
    }

    /// Returns how many known results were compared, or `None` if this CPU lacks the form.
    fn check_form(&mut self, cases: &[Vec<u8>], repeats: bool, op: &Op) -> Option<usize> {
        let (wanted, mut compared) = (CASES[usize::from(is_opaque(op))], 0);
        // Some forms seldom get operands that give a known result, as a signed division.
        for (tried, case) in cases.iter().cycle().take(1000).enumerate() {
            if tried >= wanted && compared >= wanted / 2 {
                break;
            }
            compared += usize::from(self.check(&mut case.clone(), repeats, op)?);
        }
        Some(compared)
    }
}

fn check_all(seed: u64) {
    if !is_x86_feature_detected!("avx2") || !is_x86_feature_detected!("lzcnt") {
        panic!("this CPU lacks AVX2 or LZCNT");
    }
    let mut tracee = Tracee::spawn(&mut Command::new("true")).unwrap();
    tracee.map(CODE, libc::PROT_READ | libc::PROT_EXEC);
    tracee.map(DATA, libc::PROT_READ | libc::PROT_WRITE);
    tracee.map(DATA.end..DATA.end + 0x1000, libc::PROT_READ);
    let mut bench = Bench {
        rng: Rng::with_seed(seed),
        xsave: tracee.xsave(),
        tracee,
        interpreter: Interpreter::new(),
        predictor: Predictor::new(),
    };
    let (mut compiler, mut counts, mut wrong) = (Compiler::new(), [0; 2], Vec::new());
    for ((code, _, repeats), cases) in forms(&mut bench.rng) {
        let op = compiler.compile(&cases[0], 0).unwrap();
        match catch_unwind(AssertUnwindSafe(|| bench.check_form(&cases, repeats, &op))) {
            Ok(None) => {}
            Ok(Some(1..)) => counts[usize::from(is_opaque(&op))] += 1,
            Ok(Some(0)) | Err(_) => wrong.push(code),
        }
    }
    assert!(wrong.is_empty(), "wrong, or never known: {wrong:?}");
    println!("forms with semantics, and without: {counts:?}");
    assert!(counts[0] > 1000 && counts[1] > 1000, "{counts:?}");
}

#[test]
fn each_form_does_what_the_cpu_does() {
    check_all(1);
}

#[test]
#[ignore = "long"]
fn each_form_does_so_with_other_seeds() {
    (2..8).for_each(check_all);
}
