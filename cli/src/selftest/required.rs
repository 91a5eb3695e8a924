// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The table of cases that must pass.

use vm_pmu::{Counters, Model};

const TABLE: &str = include_str!("required.txt");
const COLUMNS: [&str; 3] = ["clock", "exact", "hardware"];

fn rows() -> impl Iterator<Item = Vec<&'static str>> {
    let lines = TABLE.lines().filter(|l| l.starts_with(char::is_alphabetic));
    lines.map(|line| line.split_whitespace().collect())
}

/// The cases that may not be skipped with this model and source.
pub fn cases(model: Option<Model>, counters: Counters) -> Vec<&'static str> {
    let Some(column) = COLUMNS.iter().position(|&c| c == counters.to_string()) else {
        return Vec::new();
    };
    let is_intel = model.is_some_and(|model| model.has_pebs());
    let covers = |word| match word {
        "all" => true,
        "intel" => is_intel,
        name => model.map(Model::name) == Some(name),
    };
    let required = rows().filter(|row| row[1 + column].split(',').any(covers));
    required.map(|row| row[0]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::selftest::guest::CASES;

    #[test]
    fn the_table_has_every_case_and_source() {
        let names = Vec::from_iter(rows().map(|row| row[0]));
        assert_eq!(names, CASES.map(|(name, _)| name));
        for row in rows() {
            assert_eq!(row.len(), 1 + COLUMNS.len(), "{row:?}");
            for word in row[1..].iter().flat_map(|cell| cell.split(',')) {
                let known = ["all", "intel", "-"].contains(&word) || word.parse::<Model>().is_ok();
                assert!(known, "{row:?}");
            }
        }
        for &counters in Counters::ALL {
            assert!(cases(None, counters).contains(&"cycles"), "{counters}");
        }
    }

    #[test]
    fn rows_apply_to_their_models() {
        let has = |model, case| cases(model, Counters::Exact).contains(&case);
        assert!(has(Some(Model::Srf), "pebs-basic") && has(Some(Model::Zen4), "ibs-op"));
        assert!(!has(Some(Model::Zen4), "pebs-basic") && !has(None, "lbr-order"));
    }
}
