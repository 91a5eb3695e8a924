// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Medians with their spread, as Markdown.

use std::collections::BTreeMap;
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

/// The rows, by the names of their columns.
#[derive(Default)]
pub struct Table(BTreeMap<Vec<&'static str>, String>);

impl Table {
    /// Adds a row with one result, or one for each of BusyBox's programs.
    pub fn row(&mut self, measure: &str, cells: &[Vec<f64>]) {
        match cells {
            [_] => self.row_of(&["Result"], measure, cells),
            _ => self.row_of(&TEXT_PROGRAMS.map(|(name, ..)| name), measure, cells),
        }
    }

    /// Each of `cells` has a value for each round.
    pub fn row_of(&mut self, columns: &[&'static str], measure: &str, cells: &[Vec<f64>]) {
        let text = self.0.entry(columns.to_vec()).or_default();
        *text += &format!("| {measure} |");
        for values in cells {
            let extreme = |pick| number(values.iter().copied().reduce(pick).unwrap());
            let (middle, least, most) = (
                median(values),
                extreme(f64::min as fn(_, _) -> _),
                extreme(f64::max),
            );
            *text += &match least == most {
                true => format!(" {least} |"),
                false => format!(" {} ({least}–{most}) |", number(middle)),
            };
        }
        text.push('\n');
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (columns, rows) in self.0.iter().rev() {
            writeln!(f, "| Measure | {} |", columns.join(" | "))?;
            writeln!(f, "|{}", "---|".repeat(1 + columns.len()))?;
            writeln!(f, "{rows}")?;
        }
        Ok(())
    }
}
