// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Fetches Debian's packages into the cache, without root and without touching apt's own state.

use std::ffi::OsString;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};

use super::cache::Cache;
use super::tool::output_of;

/// The release whose own kernel, perf and QEMU are too old.
const NEEDS_BACKPORTS: &str = "bookworm";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The system's hooks act on the system's state.
const CONFIG: &str = "#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear Acquire::IndexTargets::deb::DEP-11;
#clear Acquire::IndexTargets::deb::Contents-deb;
Acquire::Languages \"none\";
Acquire::Retries \"3\";
APT::Default-Release \"\";
APT::Install-Recommends \"false\";
APT::Sandbox::User \"root\";
Debug::NoLocking \"true\";
";

/// A Debian package.
#[derive(Clone, Copy, Debug)]
pub struct Package {
    name: &'static str,
    backported: bool,
    kernel: bool,
    release: Option<&'static str>,
}

impl Package {
    /// The release's own version of a package.
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            backported: false,
            kernel: false,
            release: None,
        }
    }

    /// A package as new as Debian 13's.
    pub const fn backported(name: &'static str) -> Self {
        Self {
            backported: true,
            ..Self::new(name)
        }
    }

    /// Marks a kernel's metapackage: only the image that it points to is wanted.
    pub const fn kernel(self) -> Self {
        Self {
            kernel: true,
            ..self
        }
    }

    /// Marks a package that is wanted as one release has it.
    pub const fn only_in(self, release: &'static str) -> Self {
        Self {
            release: Some(release),
            ..self
        }
    }

    fn entry_name(self) -> String {
        let suffix = if self.backported { "+backports" } else { "" };
        format!("{}{suffix}", self.name)
    }

    /// What [`Self::fetch`] returns, if it has nothing to do.
    pub fn cached(self) -> Option<PathBuf> {
        Some(Cache::locate().ok()?.path(&self.entry_name())).filter(|root| root.exists())
    }

    /// Returns a folder with the files of the package, and of the dependencies that this system
    /// lacks, laid out as under `/`.
    pub fn fetch(self) -> Result<PathBuf> {
        if let Some(root) = self.cached() {
            return Ok(root);
        }
        let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
        let release = debian_release(&os_release).context("only on Debian can it be fetched")?;
        let wanted = self.release.unwrap_or(release);
        ensure!(wanted == release, "only Debian {wanted} has it");
        let cache = Cache::locate()?;
        cache.entry(&self.entry_name(), |root| {
            log::info!("fetching {} into {}", self.name, cache.path("").display());
            let apt = Apt {
                state: cache.path("apt"),
                debs: root.with_file_name("debs"),
                release,
            };
            apt.update()?;
            apt.download(self)?;
            apt.extract(root)
        })
    }
}

/// A private instance of apt.
struct Apt<'a> {
    state: PathBuf,
    debs: PathBuf,
    release: &'a str,
}

impl Apt<'_> {
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("LC_ALL", "C").current_dir(&self.debs);
        command.arg("-c").arg(self.state.join("apt.conf"));
        for (option, path) in [
            ("Dir::Etc::SourceList=", self.state.join("sources.list")),
            ("Dir::Etc::SourceParts=", self.state.join("empty")),
            ("Dir::Etc::Preferences=", self.state.join("empty/none")),
            ("Dir::Etc::PreferencesParts=", self.state.join("empty")),
            ("Dir::State::Lists=", self.state.join("lists")),
            ("Dir::Cache=", self.state.clone()),
            ("Dir::Cache::pkgcache=", self.state.join("pkgcache.bin")),
            ("Dir::Cache::Archives=", self.debs.clone()),
        ] {
            let mut setting = OsString::from(option);
            setting.push(path);
            command.arg("-o").arg(setting);
        }
        command
    }

    /// Runs `apt-get`, and shows each download. Its other lines speak of installing, and mislead.
    fn get(&self, args: &[&str]) -> Result<()> {
        let mut command = self.command("apt-get");
        command.args(["-q", "-y"]).args(args).stdout(Stdio::piped());
        let mut apt = command.spawn().context("cannot start apt-get")?;
        let lines = BufReader::new(apt.stdout.take().context("no pipe")?).lines();
        for line in lines.map_while(Result::ok) {
            if line.starts_with("Get:") {
                log::info!("  {line}");
            }
        }
        ensure!(apt.wait()?.success(), "apt-get {} failed", args.join(" "));
        Ok(())
    }

    /// Brings the package lists up to date, once in a process.
    fn update(&self) -> Result<()> {
        static UPDATED: OnceLock<()> = OnceLock::new();
        fs::create_dir_all(self.debs.join("partial"))?;
        if UPDATED.get().is_some() {
            return Ok(());
        }
        for dir in ["lists/partial", "empty"] {
            fs::create_dir_all(self.state.join(dir))?;
        }
        let targets = output_of(Command::new("apt-get").args([
            "indextargets",
            "--no-release-info",
            "--format=$(REPO_URI) $(RELEASE)",
            "Component: main",
            "Identifier: Packages",
        ]))?;
        let sources = sources(&targets, self.release)?;
        fs::write(self.state.join("sources.list"), sources)?;
        fs::write(self.state.join("apt.conf"), CONFIG)?;
        self.get(&["update", "--error-on=any"])?;
        UPDATED.get_or_init(|| ());
        Ok(())
    }

    fn download(&self, package: Package) -> Result<()> {
        let target = if package.backported && self.release == NEEDS_BACKPORTS {
            format!("--target-release={}-backports", self.release)
        } else {
            "--target-release=".to_owned()
        };
        let name = package.name;
        if !package.kernel {
            return self.get(&["install", "--download-only", "--reinstall", &target, name]);
        }
        let depends = output_of(self.command("apt-cache").args(["depends", &target, name]))?;
        let image = depends
            .lines()
            .find_map(|line| line.trim().strip_prefix("Depends: "))
            .with_context(|| format!("{name} points to no kernel"))?;
        self.get(&["download", &target, image])
    }

    fn extract(&self, root: &Path) -> Result<()> {
        for entry in fs::read_dir(&self.debs)? {
            let deb = entry?.path();
            if deb.extension().is_some_and(|extension| extension == "deb") {
                output_of(Command::new("dpkg-deb").arg("-x").arg(deb).arg(root))?;
            }
        }
        Ok(())
    }
}

/// The code name in an os-release file, if the system is Debian.
fn debian_release(os_release: &str) -> Option<&str> {
    let value = |key| {
        let mut lines = os_release.lines();
        lines.find_map(|line| Some(line.strip_prefix(key)?.trim_matches('"')))
    };
    value("VERSION_CODENAME=").filter(|_| value("ID=") == Some("debian"))
}

/// Picks Debian's own archives from lines of a URI and a suite, and adds its backports.
fn sources(targets: &str, release: &str) -> Result<String> {
    let targets: Vec<_> = targets.lines().filter_map(|t| t.split_once(' ')).collect();
    let serving = |suffix: &str| {
        [release, "stable", "oldstable"]
            .into_iter()
            .find_map(|name| {
                let suite = format!("{name}{suffix}");
                let serves = targets.iter().filter(|target| target.1 == suite);
                // Other vendors name suites after Debian's too, but seldom a folder.
                serves.min_by_key(|target| !target.0.ends_with("/debian/"))
            })
    };
    let mirror = serving("-updates").or_else(|| serving(""));
    let mirror = mirror.context("apt's sources name no Debian mirror")?.0;

    let mut suites = vec![(mirror, "")];
    suites.extend(serving("-security").map(|target| (target.0, "-security")));
    if release == NEEDS_BACKPORTS {
        suites.push((mirror, "-backports"));
    }
    let line = |(uri, suffix)| format!("deb [signed-by={KEYRING}] {uri} {release}{suffix} main\n");
    Ok(suites.into_iter().map(line).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_debian_has_a_release() {
        assert_eq!(
            debian_release("VERSION_CODENAME=\"trixie\"\nID=debian\n"),
            Some("trixie")
        );
        assert_eq!(
            debian_release("ID_LIKE=debian\nID=ubuntu\nVERSION_CODENAME=noble\n"),
            None
        );
    }

    #[test]
    fn other_vendors_are_ignored() {
        let targets = "http://vendor.invalid/debian/ bookworm\n\
        http://mirror.invalid/d/ bookworm\n\
        http://mirror.invalid/d/ bookworm-updates\n\
        http://security.invalid/ bookworm-security\n";
        let sources = sources(targets, "bookworm").unwrap();
        let sources: Vec<_> = sources
            .lines()
            .map(|line| line.split_once("] ").unwrap().1)
            .collect();
        assert_eq!(
            sources,
            [
                "http://mirror.invalid/d/ bookworm main",
                "http://security.invalid/ bookworm-security main",
                "http://mirror.invalid/d/ bookworm-backports main",
            ]
        );
    }

    #[test]
    fn a_newer_release_needs_no_backports() {
        let targets = "http://vendor.invalid/apt/ stable\nhttp://mirror.invalid/debian/ stable\n";
        let sources = sources(targets, "trixie").unwrap();
        assert!(sources.ends_with("] http://mirror.invalid/debian/ trixie main\n"));
        assert_eq!(sources.lines().count(), 1);
    }

    #[test]
    fn no_mirror_is_an_error() {
        assert!(sources("http://vendor.invalid/ nodistro\n", "bookworm").is_err());
    }
}
