// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! How a case is skipped.

use std::fmt;

use anyhow::{Result, ensure};

/// The error that skips a case, with the reason.
#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

/// Skips the case unless the PMU claims `what`.
pub fn claimed(claims: bool, what: &str) -> Result<()> {
    ensure!(claims, Skip(format!("the PMU does not claim {what}")));
    Ok(())
}
