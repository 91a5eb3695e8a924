// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The archives of Debian and Ubuntu: their suites, and the mirror that this system's apt uses.

use std::process::Command;
use std::str::FromStr;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};

use super::program::output_of;

const SIGNED_BY_DEBIAN: &str = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg";
const SIGNED_BY_UBUNTU: &str = "signed-by=/usr/share/keyrings/ubuntu-archive-keyring.gpg";
const BACKPORTS: &str = "-backports";

/// A release with its security updates, such as `trixie`, or with its backports too.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Suite(String);

impl Suite {
    /// The suite of a name that is known to be well formed.
    pub fn named(name: &str) -> Self {
        Self(name.into())
    }

    pub fn release(&self) -> &str {
        self.0.strip_suffix(BACKPORTS).unwrap_or(&self.0)
    }

    pub fn is_backports(&self) -> bool {
        self.0.ends_with(BACKPORTS)
    }
}

impl FromStr for Suite {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let suite = Self::named(name);
        let release = suite.release();
        ensure!(
            !release.is_empty() && release.bytes().all(|byte| byte.is_ascii_lowercase()),
            "expected a release or its backports, such as trixie or trixie-backports"
        );
        Ok(suite)
    }
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Whether a package that a kernel needs is a part of it. Those are named after its flavour.
pub fn is_kernel_part(name: &str) -> bool {
    name.ends_with("-amd64") || name.ends_with("-generic") && !name.contains("-zfs-")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Debian,
    Ubuntu,
}

/// Where this system gets its packages.
pub struct Archive {
    pub vendor: Vendor,
    /// The release that this system runs.
    pub release: String,
    pub mirror: String,
    pub security_mirror: Option<String>,
    /// The option that tells apt whom to trust.
    pub trust: &'static str,
}

impl Archive {
    /// Reads the system's release and apt's sources.
    pub fn of_this_system() -> Result<Self> {
        let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
        let (vendor, release) =
            release_of(&os_release).context("this is neither Debian nor Ubuntu")?;
        let targets = output_of(Command::new("apt-get").args([
            "indextargets",
            "--no-release-info",
            "--format=$(REPO_URI) $(RELEASE)",
            "Component: main",
            "Identifier: Packages",
        ]))?;
        Self::among(&targets, vendor, release)
    }

    /// Picks the vendor's own archives from lines of a URI and a suite.
    fn among(targets: &str, vendor: Vendor, release: &str) -> Result<Self> {
        let targets: Vec<_> = targets.lines().filter_map(|t| t.split_once(' ')).collect();
        let serving = |suffix: &str| {
            let target = [release, "stable", "oldstable"]
                .into_iter()
                .find_map(|name| {
                    let suite = format!("{name}{suffix}");
                    let serves = targets.iter().filter(|target| target.1 == suite);
                    // Other vendors name suites after Debian's too, but seldom a folder.
                    serves.min_by_key(|target| !target.0.ends_with("/debian/"))
                });
            target.map(|target| target.0.to_owned())
        };
        let mirror = serving("-updates").or_else(|| serving(""));
        Ok(Self {
            vendor,
            release: release.into(),
            mirror: mirror
                .with_context(|| format!("apt's sources name no mirror of {vendor:?}"))?,
            security_mirror: serving("-security"),
            trust: match vendor {
                Vendor::Debian => SIGNED_BY_DEBIAN,
                Vendor::Ubuntu => SIGNED_BY_UBUNTU,
            },
        })
    }

    /// The `sources.list` for a suite.
    pub fn sources(&self, suite: &Suite) -> String {
        let mut parts = vec![(&self.mirror, "")];
        parts.extend(self.security_mirror.iter().map(|uri| (uri, "-security")));
        parts.extend(suite.is_backports().then_some((&self.mirror, BACKPORTS)));
        let (trust, release) = (self.trust, suite.release());
        let line = |(uri, suffix)| format!("deb [{trust}] {uri} {release}{suffix} main\n");
        parts.into_iter().map(line).collect()
    }
}

/// The vendor and the code name in an os-release file. Systems that build on Ubuntu name its release.
fn release_of(os_release: &str) -> Option<(Vendor, &str)> {
    let value = |key| {
        let mut lines = os_release.lines();
        lines.find_map(|line| Some(line.strip_prefix(key)?.trim_matches('"')))
    };
    match value("ID=")? {
        "debian" => Some((Vendor::Debian, value("VERSION_CODENAME=")?)),
        _ => Some((Vendor::Ubuntu, value("UBUNTU_CODENAME=")?)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sources(targets: &str, release: &str, suite: &str) -> Vec<String> {
        let archive = Archive::among(targets, Vendor::Debian, release).unwrap();
        let sources = archive.sources(&suite.parse().unwrap());
        let place = |line: &str| line.split_once("] ").unwrap().1.to_owned();
        sources.lines().map(place).collect()
    }

    #[test]
    fn only_debian_and_ubuntu_have_a_release() {
        let debian = release_of("VERSION_CODENAME=\"trixie\"\nID=debian\n");
        assert_eq!(debian, Some((Vendor::Debian, "trixie")));
        let mint = release_of("ID=linuxmint\nVERSION_CODENAME=wilma\nUBUNTU_CODENAME=noble\n");
        assert_eq!(mint, Some((Vendor::Ubuntu, "noble")));
        assert_eq!(release_of("ID=fedora\nVERSION_CODENAME=\"\"\n"), None);
    }

    #[test]
    fn any_suite_comes_from_debians_mirror_and_no_other_vendors() {
        let targets = "http://vendor.invalid/debian/ bookworm\n\
        http://mirror.invalid/d/ bookworm\n\
        http://mirror.invalid/d/ bookworm-updates\n\
        http://security.invalid/ bookworm-security\n";
        assert_eq!(
            sources(targets, "bookworm", "trixie-backports"),
            [
                "http://mirror.invalid/d/ trixie main",
                "http://security.invalid/ trixie-security main",
                "http://mirror.invalid/d/ trixie-backports main",
            ]
        );
    }

    #[test]
    fn a_release_comes_without_its_backports() {
        let targets = "http://vendor.invalid/apt/ stable\nhttp://mirror.invalid/debian/ stable\n";
        assert_eq!(
            sources(targets, "trixie", "trixie"),
            ["http://mirror.invalid/debian/ trixie main"]
        );
    }

    #[test]
    fn no_mirror_is_an_error() {
        assert!(
            Archive::among(
                "http://vendor.invalid/ nodistro\n",
                Vendor::Debian,
                "bookworm"
            )
            .is_err()
        );
    }

    #[test]
    fn a_suite_is_a_plain_name() {
        for name in ["", "-backports", "../x", "a b", "trixie-security", "13"] {
            assert!(name.parse::<Suite>().is_err(), "{name}");
        }
    }
}
