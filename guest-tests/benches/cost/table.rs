// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Medians with their spread, as Markdown.

use std::fmt;

use vm_pmu_guest_tests::TEXT_PROGRAMS;

pub fn median(values: &[f64]) -> f64 {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn number(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        0.01.. => 2,
        _ => 4,
    };
    format!("{value:.decimals$}")
}

/// The rows with a column for each program, then those with one figure.
#[derive(Default)]
pub struct Table([String; 2]);

impl Table {
    /// Adds a row. Each of `cells` has a value for each round.
    pub fn row(&mut self, measure: &str, cells: &[Vec<f64>]) {
        let text = &mut self.0[usize::from(cells.len() == 1)];
        *text += &format!("| {measure} |");
        for values in cells {
            let extreme = |pick| number(values.iter().copied().reduce(pick).unwrap());
            let (middle, least, most) = (
                median(values),
                extreme(f64::min as fn(_, _) -> _),
                extreme(f64::max),
            );
            *text += &format!(" {} ({least}–{most}) |", number(middle));
        }
        text.push('\n');
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns: [&[_]; 2] = [&TEXT_PROGRAMS.map(|(name, ..)| name), &["Result"]];
        for (rows, columns) in self.0.iter().zip(columns) {
            if !rows.is_empty() {
                writeln!(f, "| Measure | {} |", columns.join(" | "))?;
                writeln!(f, "|{}", "---|".repeat(1 + columns.len()))?;
                writeln!(f, "{rows}")?;
            }
        }
        Ok(())
    }
}
