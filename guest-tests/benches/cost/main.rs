// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Prints the table of `docs/performance.md`.
//!
//! Usage: `cargo bench --workspace --bench cost [-- GROUP...]`

mod counting;
mod exits;
mod files;
mod guest;
mod machine;
mod slowdown;
mod table;
mod traps;

use std::env;
use std::process::ExitCode;

use table::Table;
use vm_pmu_guest_tests::translator_footprint;

/// How often each figure is measured.
const ROUNDS: usize = 5;

/// The groups of rows.
const GROUPS: [&str; 9] = [
    "exits", "exact", "counting", "traps", "idle", "slowdown", "totals", "memory", "files",
];

fn main() -> ExitCode {
    let args: Vec<_> = env::args().skip(1).collect();
    if args == [traps::INSIDE] {
        traps::measure();
        return ExitCode::SUCCESS;
    }
    // Only `cargo bench` passes this, and `cargo test --all-targets` is not to take ten minutes.
    if !args.iter().any(|arg| arg == "--bench") {
        println!("skipped: run this with cargo bench");
        return ExitCode::SUCCESS;
    }
    let named: Vec<_> = args.iter().filter(|arg| *arg != "--bench").collect();
    if let Some(name) = named.iter().find(|name| !GROUPS.contains(&name.as_str())) {
        eprintln!(
            "no group of rows is named {name}: try {}",
            GROUPS.join(", ")
        );
        return ExitCode::FAILURE;
    }
    let wanted = |group: &str| named.is_empty() || named.iter().any(|name| *name == group);

    let mut table = Table::default();
    let needs_traps = ["traps", "idle", "memory"].into_iter().any(wanted);
    let traps = needs_traps.then(traps::Results::fetch);
    if wanted("exits") {
        exits::report(&mut table);
    }
    if wanted("slowdown") {
        slowdown::report(&mut table);
    }
    if wanted("exact") {
        guest::exact(&mut table);
    }
    if wanted("counting") {
        counting::report(&mut table);
    }
    if wanted("memory") {
        let [small, large] = translator_footprint();
        table.row(
            "The translator's memory for 2 MiB of code, MiB",
            &[vec![small]],
        );
        table.row("For 20 MiB", &[vec![large]]);
    }
    if wanted("files") {
        files::report(&mut table);
    }
    if wanted("idle") {
        guest::idle(&mut table);
    }
    if wanted("totals") {
        guest::totals(&mut table);
    }
    if let Some(traps) = &traps {
        traps.report(&mut table, &wanted);
    }
    print!("{table}");
    ExitCode::SUCCESS
}
