// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Compares look-ahead, the stepper and the real CPU on stretches of BusyBox's programs.

use std::collections::BTreeMap;
use std::env;
use std::io::ErrorKind;
use std::process::Command;
use std::time::Duration;

use iced_x86::Mnemonic;

use super::super::Interpreter;
use crate::guest::Vcpu;
use crate::testing::tracee::Tracee;
use crate::trace::decode;
use crate::trace::predict::{Prediction, Predictor};

const STRETCHES: usize = 8;
const STEPS: usize = 4000;

/// Follows `tracee` for [`STEPS`] instructions, and counts those at which the interpreter stops.
/// `None` if the program ends first.
fn follow(
    tracee: &mut Tracee,
    interpreter: &mut Interpreter,
    stops: &mut BTreeMap<Mnemonic, usize>,
) -> Option<()> {
    let (mut predictor, mut left) = (Predictor::new(), STEPS);
    while left > 0 {
        tracee.read_maps();
        interpreter.start(tracee.cpu());
        let next = || Some((interpreter.step(&tracee.linear())?, interpreter.known()));
        let forecast: Vec<_> = std::iter::from_fn(next).take(left).collect();
        left -= forecast.len();
        let instruction = |tracee: &Tracee| decode(&tracee.linear(), tracee.cpu()).unwrap();
        for (step, known) in &forecast {
            assert_eq!(
                predictor.predict(tracee, tracee.cpu()),
                Prediction::Step(*step)
            );
            let repeats = instruction(tracee).is_string_instruction();
            assert_eq!(tracee.step(repeats), Some(libc::SIGTRAP));
            assert_eq!(tracee.cpu().rip, step.next);
            assert!(known.agrees(&tracee.cpu().registers), "{step:x?}");
        }
        assert!(!interpreter.is_outdated(&tracee.linear(), 0..forecast.len()));
        if left > 0 {
            *stops.entry(instruction(tracee).mnemonic()).or_default() += 1;
        }
        // As in the tracer, only an instruction that starts no forecast is stepped.
        if forecast.is_empty() {
            tracee.step(instruction(tracee).is_string_instruction())?;
            left -= 1;
        }
    }
    Some(())
}

fn compare(arguments: &[&str]) {
    let mut command = Command::new(env::var_os("VM_PMU_BUSYBOX").unwrap_or("busybox".into()));
    let text = concat!(env!("CARGO_MANIFEST_DIR"), "/LICENSE-APACHE");
    command.args(arguments).args([text; 300]);
    let spawn = || Tracee::spawn(Command::new(command.get_program()).args(command.get_args()));
    let mut tracee = match spawn() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            panic!("no busybox on PATH or in VM_PMU_BUSYBOX");
        }
        tracee => tracee.unwrap(),
    };
    let (mut interpreter, mut stops, mut done) = (Interpreter::new(), BTreeMap::new(), 0);
    while done < STRETCHES {
        // The C library's start is not the program's work, and neither is a system call's restart.
        let working = |tracee: &Tracee| {
            let io = std::fs::read_to_string(format!("/proc/{}/io", tracee.pid())).unwrap();
            let read = io.split_whitespace().nth(1).unwrap();
            read.parse::<u64>().unwrap() > 20_000
        };
        let followed = match tracee.run_for(Duration::from_millis(4)) {
            true if !working(&tracee) => continue,
            true => {
                (tracee.step(true)).and_then(|_| follow(&mut tracee, &mut interpreter, &mut stops))
            }
            false => None,
        };
        match followed {
            Some(()) => done += 1,
            None => tracee = spawn().unwrap(),
        }
    }
    let mean = STRETCHES * STEPS / stops.values().sum::<usize>().max(1);
    println!("{}: {mean} steps for each stop, at {stops:?}", arguments[0]);
    // The C library's AVX-512 string functions keep their results in mask registers.
    assert!(mean > 200 || is_x86_feature_detected!("avx512vl"));
}

#[test]
fn gzip() {
    compare(&["gzip", "-c"]);
}

#[test]
fn sort() {
    compare(&["sort"]);
}

#[test]
fn awk() {
    compare(&["awk", "{ for (i = 1; i <= NF; i++) n[$i]++ }"]);
}

#[test]
fn bzip2() {
    compare(&["bzip2", "-c"]);
}
