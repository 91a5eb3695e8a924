// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Finds a program: where the user said, in the cache, on `PATH` or among Debian's packages.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::archive::Suite;
use super::package::Package;
use super::program::{Program, output_of};
use crate::input::{self, is_elf};

/// A program that we need, and where Debian has it.
pub struct Tool {
    pub name: &'static str,
    /// The least major and minor version that `--version` may print.
    pub least_version: Option<(u32, u32)>,
    pub package: Package,
}

impl Tool {
    pub const fn any_version(name: &'static str, package: &'static str) -> Self {
        Self {
            name,
            least_version: None,
            package: Package::Any(package),
        }
    }

    /// The file that the user `named` with `option`, or else the result of [`Self::find`].
    pub fn named_or_found(
        &self,
        named: Option<&Path>,
        option: &str,
        suite: Option<&Suite>,
    ) -> Result<Program> {
        let Some(path) = named else {
            let version = self.least_version;
            let version = version.map(|(major, minor)| format!(" {major}.{minor} or later"));
            let (name, version) = (self.name, version.unwrap_or_default());
            let cure = || format!("install {name}{version}, or name it with {option}");
            return self.find(suite).with_context(cure);
        };
        let usable = || {
            input::check(path, input::MAX_SIZE)?;
            let path = fs::canonicalize(path)?;
            ensure!(which::which(&path).is_ok(), "not an executable file");
            Ok(path)
        };
        let path = usable().with_context(|| format!("{option} {}", path.display()))?;
        Ok(Program::installed(path))
    }

    /// Looks in the cache, then on `PATH`, and fetches the package as a last resort. With a
    /// `suite`, only its package will do.
    pub fn find(&self, suite: Option<&Suite>) -> Result<Program> {
        if suite.is_none()
            && !self.package.is_cached()
            && let Some(path) = self.installed()
        {
            return Ok(Program::installed(path));
        }
        let root = self.package.fetch(suite)?;
        let path = ["usr/bin", "bin"]
            .map(|dir| root.join(dir).join(self.name))
            .into_iter()
            .find(|path| path.exists())
            .with_context(|| format!("{} lacks {}; delete it", root.display(), self.name))?;
        let root = Some(root);
        Ok(Program { path, root })
    }

    fn installed(&self) -> Option<PathBuf> {
        // Some systems wrap perf in a script, which would not work in a guest.
        let path = which::which(self.name).ok().filter(|path| is_elf(path))?;
        if let Some(least) = self.least_version {
            let banner = output_of(Command::new(&path).arg("--version")).ok()?;
            parse_version(&banner).filter(|&version| version >= least)?;
        }
        Some(path)
    }
}

fn parse_version(banner: &str) -> Option<(u32, u32)> {
    let (_, version) = banner.split_once("version ")?;
    let mut numbers = version.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_from_banners() {
        let qemu = "QEMU emulator version 10.0.2 (Debian 1:10.0.2+ds-2)";
        assert_eq!(parse_version(qemu), Some((10, 0)));
        assert_eq!(parse_version("perf version 6.13-rc1\n"), Some((6, 13)));
        assert_eq!(parse_version("perf version \n"), None);
    }

    #[test]
    fn a_bad_file_is_blamed_on_its_option() {
        let dir = tempfile::tempdir().unwrap();
        let text = tempfile::NamedTempFile::new().unwrap();
        for path in [dir.path(), &dir.path().join("absent"), text.path()] {
            let error = Tool::any_version("x", "x")
                .named_or_found(Some(path), "--x", None)
                .unwrap_err();
            assert!(error.to_string().starts_with("--x "), "{error}");
        }
    }
}
