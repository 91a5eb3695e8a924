// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vm-pmu count`: a `run` that counts its command exactly, and compares that with an earlier count.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use vm_pmu::Counters;

use super::run::{Extras, RunArgs, run};
use crate::exit::CannotWrite;
use crate::input;
use crate::output::{self, Output};
use crate::protocol::order::Counts;

/// The status after a regression.
const REGRESSED: u8 = 1;

#[derive(Debug, Args)]
pub struct CountArgs {
    /// Print JSON, and send CMD's standard output to standard error
    #[arg(long)]
    json: bool,
    /// Fail if a count has grown since FILE, the output of `count --json`
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,
    /// How much a count may grow
    #[arg(long, value_name = "PERCENT", default_value = "1", requires = "compare", value_parser = parse_percent)]
    threshold: f64,
    #[command(flatten)]
    run: RunArgs,
}

fn parse_percent(text: &str) -> Result<f64> {
    let percent = text
        .trim()
        .trim_end_matches('%')
        .trim_end()
        .parse::<f64>()
        .ok();
    let percent = percent.filter(|percent| percent.is_finite() && *percent >= 0.0);
    percent.context("expected a percentage, such as 0.5 or 2%")
}

fn named(counts: Counts) -> [(&'static str, u64); 2] {
    [
        ("instructions", counts.instructions),
        ("branches", counts.branches),
    ]
}

fn read_counts(path: &Path, args: &RunArgs) -> Result<Counts> {
    let json = input::read_json(path, args.machine.timeout)?;
    serde_json::from_str(&json).context("it is not the output of `vm-pmu count --json`")
}

/// By how many percent each count exceeds the earlier one.
fn growth(now: Counts, earlier: Counts) -> [f64; 2] {
    let percent =
        |now: u64, earlier: u64| 100.0 * (now as f64 - earlier as f64) / earlier.max(1) as f64;
    [
        percent(now.instructions, earlier.instructions),
        percent(now.branches, earlier.branches),
    ]
}

fn table(counts: Counts, earlier: Option<Counts>) -> String {
    let line = |(index, (name, count)): (usize, (&str, u64))| match earlier {
        Some(earlier) => format!(
            "{count:>15} {name:<12} {:+.3}%\n",
            growth(counts, earlier)[index]
        ),
        None => format!("{count:>15} {name}\n"),
    };
    named(counts).into_iter().enumerate().map(line).collect()
}

/// Returns the command's exit status, or else whether it has regressed.
pub fn count(mut args: CountArgs) -> Result<u8> {
    let source = args.run.pmu.counters.get_or_insert(Counters::Exact);
    ensure!(
        *source == Counters::Exact,
        "count is always exact; for other counters, use run -- perf stat"
    );
    let earlier = args.compare.as_deref().map(|path| {
        read_counts(path, &args.run).with_context(|| format!("--compare {}", path.display()))
    });
    let earlier = earlier.transpose()?;
    let extras = Extras {
        counts: true,
        merged: args.json,
    };
    let (status, counts) = run(args.run, extras)?;
    // The count of a command that has failed must not become a baseline.
    let Some(counts) = counts.filter(|_| status == 0) else {
        ensure!(status != 0, "the guest sent no counts");
        output::say(format_args!(
            "the command's status was {status}, so there are no counts"
        ));
        return Ok(status);
    };
    let text = match args.json {
        true => serde_json::to_string(&counts)? + "\n",
        false => table(counts, earlier),
    };
    (Output::Stdout.write_all(text.as_bytes())).context(CannotWrite("standard output".into()))?;

    let (mut status, threshold) = (0, args.threshold);
    for ((name, _), grown) in named(counts)
        .into_iter()
        .zip(earlier.iter().flat_map(|&earlier| growth(counts, earlier)))
    {
        if grown > threshold {
            output::say(format_args!(
                "{name} grew by {grown:.3}%, and --threshold is {threshold}%"
            ));
            status = REGRESSED;
        }
    }
    Ok(status)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_threshold_may_have_its_sign() {
        assert_eq!(
            ["2", "2%", " 2 % "].map(|text| parse_percent(text).unwrap()),
            [2.0; 3]
        );
        for text in ["", "%", "-1", "nan", "inf", "1,5"] {
            assert!(parse_percent(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_table_gives_each_count_and_its_change() {
        let counts = |instructions, branches| Counts {
            instructions,
            branches,
        };
        assert_eq!(
            table(counts(1010, 150), Some(counts(1000, 200))),
            "           1010 instructions +1.000%\n            150 branches     -25.000%\n"
        );
    }
}
