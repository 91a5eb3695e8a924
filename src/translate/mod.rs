// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Counts ring 3 without single-stepping, by letting the guest run a copy that counts for itself.
//!
//! The copy is made block by block, in memory that the guest's kernel knows nothing of. Each block
//! adds its events to totals in that memory. The vCPU runs it in ring 3 with interrupts blocked, on
//! page tables that repeat the program's half of the address space, so the program's own rights apply.
//!
//! Whatever stops the vCPU, it is first brought back to a state that the program could be in, at one
//! of its own instructions. Faults, system calls and all that is unusual then happen natively, under
//! the tracer. Nothing of the copy is ever saved, or seen by the kernel.

#![forbid(unsafe_code)]

mod assembler;
mod block;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod layout;
mod memory;
mod outcome;
mod pages;
mod space;
mod tally;
#[cfg(test)]
mod tests;
mod translator;

pub use memory::TranslatorMemory;
pub(crate) use outcome::{Left, MOST_EVENTS, Start};
pub(crate) use translator::Translator;
