// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Fetches a package into the cache, from a given suite or from the first that has it.
//!
//! The entry `NAME+SUITE` is a folder laid out as under `/`, and `NAME+default` links to one.

use std::io::ErrorKind::AlreadyExists;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, bail};

use super::apt::Apt;
use super::archive::{Archive, Suite, Vendor};
use super::cache::Cache;
use super::mirror::{self, Mirror};

/// The releases whose own kernel, perf and QEMU are too old.
const OLD_RELEASES: [&str; 2] = ["bullseye", "bookworm"];
/// Where to look when this system's release cannot serve.
const FALLBACKS: [&str; 2] = ["trixie", "stable"];

const KERNEL: &str = "linux-image-cloud-amd64";
/// The newer kernel among Debian 12's security updates.
const BOOKWORM_NEWER_KERNEL: &str = "linux-image-6.12-cloud-amd64";

/// The first long-term release of Ubuntu whose kernel, perf and QEMU will do, and that kernel.
const UBUNTU_RELEASE: &str = "resolute";
const UBUNTU_KERNEL: &str = "linux-image-virtual";

/// Where packages come from.
enum Origin {
    Apt(Archive),
    Mirror(Mirror),
}

impl Origin {
    /// The mirror that the user has named, or else apt's.
    fn find() -> Result<Self> {
        match env::var(mirror::VARIABLE)
            .ok()
            .filter(|url| !url.is_empty())
        {
            Some(url) => Mirror::new(&url).map(Self::Mirror),
            None => Archive::of_this_system()
                .map(Self::Apt)
                .with_context(name_a_mirror),
        }
    }
}

fn name_a_mirror() -> String {
    format!(
        "to fetch it from Debian, set {} to the address of any Debian mirror",
        mirror::VARIABLE
    )
}

/// A package of Debian or Ubuntu.
#[derive(Clone, Copy, Debug)]
pub enum Package {
    /// Any version will do.
    Any(&'static str),
    /// It must be as new as Debian 13's.
    Recent(&'static str),
    /// A recent kernel with its modules, and nothing that they depend on.
    Kernel,
}

impl Package {
    fn name(self) -> &'static str {
        match self {
            Self::Any(name) | Self::Recent(name) => name,
            Self::Kernel => KERNEL,
        }
    }

    fn entry(self, cache: &Cache, suite: Option<&Suite>) -> PathBuf {
        let suite = suite.map_or("default".into(), Suite::to_string);
        cache.path(&format!("{}+{suite}", self.name()))
    }

    /// Whether [`Self::fetch`] has nothing to do when it is given no suite.
    pub fn is_cached(self) -> bool {
        Cache::locate().is_ok_and(|cache| self.entry(&cache, None).exists())
    }

    /// Returns a folder with the files of the package, and of the dependencies that this system
    /// lacks. A package of another release comes with all of them.
    pub fn fetch(self, suite: Option<&Suite>) -> Result<PathBuf> {
        let cache = Cache::locate()?;
        let entry = self.entry(&cache, suite);
        if !entry.exists() {
            let origin = Origin::find()?;
            match (suite, &origin) {
                (Some(_), Origin::Apt(archive)) if archive.vendor != Vendor::Debian => {
                    bail!(name_a_mirror())
                }
                (Some(suite), _) => drop(self.fetch_as(self.name(), suite, &origin, &cache)?),
                (None, _) => self.fetch_default(&origin, &cache)?,
            }
        }
        Ok(fs::canonicalize(entry)?)
    }

    /// The names and suites to try, best first.
    fn candidates(self, origin: &Origin) -> Vec<(&'static str, Suite)> {
        let release = match origin {
            Origin::Mirror(_) => FALLBACKS[0],
            Origin::Apt(archive) if archive.vendor == Vendor::Debian => &archive.release,
            Origin::Apt(archive) => {
                return vec![match self {
                    Self::Any(name) => (name, Suite::named(&archive.release)),
                    Self::Recent(name) => (name, Suite::named(UBUNTU_RELEASE)),
                    Self::Kernel => (UBUNTU_KERNEL, Suite::named(UBUNTU_RELEASE)),
                }];
            }
        };
        let mut candidates = Vec::new();
        if matches!(self, Self::Any(_)) || !OLD_RELEASES.contains(&release) {
            candidates.push((self.name(), release));
        } else if release == "bookworm" {
            candidates.push((self.name(), "bookworm-backports"));
            if matches!(self, Self::Kernel) {
                candidates.push((BOOKWORM_NEWER_KERNEL, release));
            }
        }
        let fallbacks = FALLBACKS.into_iter().filter(|suite| *suite != release);
        candidates.extend(fallbacks.map(|suite| (self.name(), suite)));
        let named = |(name, suite)| (name, Suite::named(suite));
        candidates.into_iter().map(named).collect()
    }

    /// Links the default entry to the first candidate that can be fetched.
    fn fetch_default(self, origin: &Origin, cache: &Cache) -> Result<()> {
        let mut first_error = None;
        for (name, suite) in self.candidates(origin) {
            match self.fetch_as(name, &suite, origin, cache) {
                Ok(root) => {
                    let link = self.entry(cache, None);
                    if !link.exists() {
                        // Its target may have been deleted.
                        let _ = fs::remove_file(&link);
                    }
                    return match symlink(root.file_name().unwrap_or_default(), link) {
                        Err(error) if error.kind() == AlreadyExists => Ok(()),
                        result => Ok(result?),
                    };
                }
                // The fault is this machine's, and no other suite would cure it.
                Err(error) if error.is::<std::io::Error>() => return Err(error),
                Err(error) => {
                    log::warn!("{error:#}");
                    first_error.get_or_insert(error);
                }
            }
        }
        Err(first_error.expect("there are candidates"))
    }

    fn fetch_as(
        self,
        name: &str,
        suite: &Suite,
        origin: &Origin,
        cache: &Cache,
    ) -> Result<PathBuf> {
        let fetched = cache.entry(&format!("{name}+{suite}"), |root| {
            let folder = cache.path("");
            log::info!("fetching {name} from {suite} into {}", folder.display());
            let archive = match origin {
                Origin::Apt(archive) => archive,
                Origin::Mirror(mirror) => {
                    return mirror.unpack(suite, name, matches!(self, Self::Kernel), root);
                }
            };
            let apt = Apt {
                archive,
                suite,
                state: cache.path("apt"),
                debs: root.with_file_name("debs"),
            };
            apt.update()?;
            match self {
                Self::Kernel => apt.download_kernel(name)?,
                _ => apt.download(name)?,
            }
            apt.extract(root)
        });
        fetched.with_context(|| format!("cannot fetch {name} from {suite}"))
    }
}

#[cfg(test)]
mod tests;
