// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tests that boot guests. They share one binary, so that they link once and share the limit on
//! parallel guests.

mod branches;
mod checks;
mod ci;
mod command;
mod cost;
mod counts;
mod endurance;
mod fairness;
mod hardware;
mod hosts;
mod install;
mod living;
mod local;
mod matrix;
mod migration;
mod mistakes;
mod models;
mod perf;
mod plain;
mod precise;
mod programs;
mod quick_start;
mod records;
mod replay;
mod selftest;
mod system_wide;
mod terminal;
mod tools;
mod translator;
mod undisturbed;
