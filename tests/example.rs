// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The example embeds the PMU in at most 50 lines.

#[test]
fn at_most_50_lines_concern_the_pmu() {
    let lines = include_str!("../examples/embed/main.rs")
        .lines()
        .map(str::trim);
    let code = lines.filter(|line| !line.is_empty() && !line.starts_with("//"));
    assert!(code.count() <= 50);
    let rest = include_str!("../examples/embed/machine.rs");
    assert!(!rest.to_lowercase().contains("pmu"));
}
