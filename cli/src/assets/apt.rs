// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A private instance of apt, which needs no root and does not touch the system's own state.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, bail};

use super::archive::{Archive, Suite, is_kernel_part};
use super::program::output_of;

/// The system's hooks act on the system's state. Suites share their lists, so none are cleaned up.
const CONFIG: &str = "#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear Acquire::IndexTargets::deb::DEP-11;
#clear Acquire::IndexTargets::deb::Contents-deb;
Acquire::Languages \"none\";
Acquire::Retries \"3\";
APT::Default-Release \"\";
APT::Get::List-Cleanup \"false\";
APT::Install-Recommends \"false\";
APT::Sandbox::User \"root\";
Debug::NoLocking \"true\";
";

/// Downloads packages of one suite.
pub struct Apt<'a> {
    pub archive: &'a Archive,
    pub suite: &'a Suite,
    /// The folder for lists, which is kept.
    pub state: PathBuf,
    /// The folder for packages, which is new.
    pub debs: PathBuf,
}

impl Apt<'_> {
    fn suite_file(&self, extension: &str) -> PathBuf {
        self.state.join(format!("{}.{extension}", self.suite))
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("LC_ALL", "C").current_dir(&self.debs);
        command.arg("-c").arg(self.state.join("apt.conf"));
        let none = self.state.join("empty/none");
        // Another release can use nothing that is installed here.
        let foreign = self.suite.release() != self.archive.release;
        let installed = foreign.then(|| ("Dir::State::status=", none.clone()));
        let settings = [
            ("Dir::Etc::SourceList=", self.suite_file("list")),
            ("Dir::Etc::SourceParts=", self.state.join("empty")),
            ("Dir::Etc::Preferences=", none),
            ("Dir::Etc::PreferencesParts=", self.state.join("empty")),
            ("Dir::State::Lists=", self.state.join("lists")),
            ("Dir::Cache=", self.state.clone()),
            ("Dir::Cache::pkgcache=", self.suite_file("bin")),
            ("Dir::Cache::Archives=", self.debs.clone()),
        ];
        for (option, path) in settings.into_iter().chain(installed) {
            let mut setting = OsString::from(option);
            setting.push(path);
            command.arg("-o").arg(setting);
        }
        command
    }

    /// Runs `apt-get`, and shows each download. Its other lines speak of installing, and mislead.
    fn get(&self, args: &[&str]) -> Result<()> {
        let mut errors = tempfile::tempfile_in(&self.debs)?;
        let mut command = self.command("apt-get");
        command.args(["-q", "-y"]).args(args);
        command.stdout(Stdio::piped()).stderr(errors.try_clone()?);
        let mut apt = command.spawn().context("cannot start apt-get")?;
        let lines = BufReader::new(apt.stdout.take().context("no pipe")?).lines();
        for line in lines.map_while(Result::ok) {
            if line.starts_with("Get:") {
                log::info!("  {line}");
            }
        }
        if apt.wait()?.success() {
            return Ok(());
        }
        let mut text = String::new();
        errors.rewind()?;
        errors.read_to_string(&mut text)?;
        let cause = text.lines().find_map(|line| line.strip_prefix("E: "));
        bail!("apt-get {} failed: {}", args[0], cause.unwrap_or(&text))
    }

    /// Brings the suite's lists up to date, once in a process. Those that arrive may be enough, so
    /// a missing one is only reported.
    pub fn update(&self) -> Result<()> {
        static UPDATED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
        fs::create_dir_all(self.debs.join("partial"))?;
        let list = self.suite_file("list");
        if !UPDATED.lock().expect("no panic").insert(list.clone()) {
            return Ok(());
        }
        for dir in ["lists/partial", "empty"] {
            fs::create_dir_all(self.state.join(dir))?;
        }
        fs::write(list, self.archive.sources(self.suite))?;
        fs::write(self.state.join("apt.conf"), CONFIG)?;
        if let Err(error) = self.get(&["update", "--error-on=any"]) {
            log::warn!("{error:#}");
        }
        Ok(())
    }

    /// The option that prefers the suite's packages.
    fn target(&self) -> String {
        match self.suite.is_backports() {
            true => format!("--target-release={}", self.suite),
            false => "--target-release=".into(),
        }
    }

    /// Names a package so that the release's older one cannot stand in for a missing backport.
    fn strictly(&self, name: &str) -> String {
        match self.suite.is_backports() {
            true => format!("{name}/{}", self.suite),
            false => name.into(),
        }
    }

    /// Downloads a package, and the dependencies that this system lacks.
    pub fn download(&self, name: &str) -> Result<()> {
        let (target, name) = (self.target(), self.strictly(name));
        self.get(&["install", "--download-only", "--reinstall", &target, &name])
    }

    /// Downloads the kernel that a metapackage points to, however that is split into packages.
    pub fn download_kernel(&self, metapackage: &str) -> Result<()> {
        let target = self.target();
        let mut parts = vec![self.strictly(metapackage)];
        let mut next = 0;
        while next < parts.len() {
            let mut command = self.command("apt-cache");
            let listing = output_of(command.args(["depends", &target]).args(&parts[next..]))?;
            next = parts.len();
            for line in listing.lines() {
                if let Some(name) = line.trim().strip_prefix("Depends: ")
                    && is_kernel_part(name)
                    && !parts.iter().any(|part| part == name)
                {
                    parts.push(name.into());
                }
            }
        }
        let mut args = vec!["download", &target];
        args.extend(parts.iter().map(String::as_str));
        self.get(&args)
    }

    /// Unpacks all that was downloaded.
    pub fn extract(&self, root: &Path) -> Result<()> {
        for entry in fs::read_dir(&self.debs)? {
            let deb = entry?.path();
            if deb.extension().is_some_and(|extension| extension == "deb") {
                output_of(Command::new("dpkg-deb").arg("-x").arg(deb).arg(root))?;
            }
        }
        Ok(())
    }
}
