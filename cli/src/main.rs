//! The `vm-pmu` command.

fn main() {}
