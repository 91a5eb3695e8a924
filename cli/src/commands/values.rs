// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Parses the values of options.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::TypedValueParser;

use crate::image::MIB;

pub fn cpus() -> impl TypedValueParser<Value = u8> {
    clap::value_parser!(u8).range(1..=64)
}

pub fn parse_memory(text: &str) -> Result<u64> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text)?;
    ensure!(
        (MIB..=1 << 40).contains(&bytes),
        "expected a size with a unit, such as 512M or 2G, of at most 1T"
    );
    Ok(bytes.next_multiple_of(2 * MIB))
}

pub fn parse_timeout(text: &str) -> Result<Duration> {
    let seconds: f64 = text.parse()?;
    ensure!(
        (1e-3..=1e9).contains(&seconds),
        "expected from 0.001 to 1000000000 seconds"
    );
    Ok(Duration::from_secs_f64(seconds))
}

pub fn parse_interval(text: &str) -> Result<Duration> {
    let milliseconds = text.parse::<NonZeroU32>().ok();
    let milliseconds = milliseconds.context("expected a whole number of milliseconds, from 1")?;
    Ok(Duration::from_millis(milliseconds.get().into()))
}
