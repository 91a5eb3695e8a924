// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Counts ring 3 without single-stepping, by letting the guest run a copy that counts for itself.
//!
//! The copy is made block by block, in memory that the guest's kernel knows nothing of. Each block
//! takes its events off budgets in that memory, and logs its branch if the LBR records. The vCPU runs
//! it in ring 3 with interrupts blocked, on page tables that repeat the program's half of the address
//! space, so the program's own rights apply.
//!
//! Whatever ends such a *stay*, the vCPU is first brought back to a state that the program could be
//! in. All that is unusual, and the last events before an overflow, then happen natively under the
//! tracer. Nothing of the copy is ever saved, or seen by the kernel.

#![forbid(unsafe_code)]

mod assembler;
mod batch;
mod block;
mod code;
mod decode;
mod flags;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod history;
mod images;
mod layout;
mod marks;
mod memory;
mod outcome;
mod pages;
#[cfg(any(test, fuzzing))]
mod rig;
mod space;
mod spaces;
mod stay;
mod tables;
mod tally;
#[cfg(test)]
mod tests;
mod translator;

pub use memory::TranslatorMemory;
pub(crate) use outcome::{Ending, Left, Needs, Start};
pub(crate) use translator::Translator;
