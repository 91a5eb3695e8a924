// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The options that say what a guest of `run` sees of the host.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustix::fs::Mode;
use rustix::process::umask;

use super::machine::MachineArgs;
use crate::protocol::job::View;
use crate::share::is_hidden;

#[derive(Debug, Args)]
pub struct ViewArgs {
    /// Let CMD write to this folder too, as it may to the working folder (repeatable)
    #[arg(long, value_name = "PATH")]
    pub rw: Vec<PathBuf>,
    /// Show CMD none of this machine's files or variables: it gets BusyBox, perf and --copy
    #[arg(long, conflicts_with = "rw")]
    pub isolated: bool,
}

/// The real path of a file or folder that a guest can be given.
fn real(path: &Path) -> Result<PathBuf> {
    let (real, kind) = (fs::canonicalize(path)?, fs::metadata(path)?.file_type());
    ensure!(
        kind.is_file() || kind.is_dir(),
        "it is neither a file nor a folder"
    );
    ensure!(
        !is_hidden(&real)?,
        "the guest has its own /proc, /sys and /dev"
    );
    Ok(real)
}

fn lies_in(path: &Path, folders: &[PathBuf]) -> bool {
    folders.iter().any(|folder| path.starts_with(folder))
}

impl ViewArgs {
    /// `None` for an isolated guest.
    pub fn view(&self, machine: &MachineArgs) -> Result<Option<View>> {
        if self.isolated {
            return Ok(None);
        }
        let here = real(Path::new("."));
        let here =
            here.context("cannot give the guest the working folder; --isolated runs without it")?;
        let mut private = Vec::new();
        for path in &machine.copy {
            let copy = real(path).and_then(|real| {
                ensure!(!real.starts_with("/dev"), "the guest has its own /dev");
                Ok(real)
            });
            private.push(copy.with_context(|| format!("cannot copy {}", path.display()))?);
        }
        let mut writable = Vec::new();
        for path in &self.rw {
            writable.push(real(path).with_context(|| format!("--rw {}", path.display()))?);
        }
        if machine.out.is_none() && !lies_in(&here, &private) {
            writable.push(here.clone());
        }
        let (writable, private) = arrange(writable, private)?;
        let mask = umask(Mode::empty());
        umask(mask);
        Ok(Some(View {
            working_folder: here.into(),
            writable: writable.into_iter().map(Into::into).collect(),
            private: private.into_iter().map(Into::into).collect(),
            host_name: rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned()
                .into(),
            umask: mask.bits(),
        }))
    }
}

/// Leaves the outermost writable folders, and the copies that need a mount to stay private.
fn arrange(
    mut writable: Vec<PathBuf>,
    mut private: Vec<PathBuf>,
) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    if let Some(both) = writable.iter().find(|folder| lies_in(folder, &private)) {
        anyhow::bail!("--rw {} lies within a --copy", both.display());
    }
    for paths in [&mut writable, &mut private] {
        paths.sort();
        paths.dedup_by(|later, earlier| later.starts_with(earlier));
    }
    private.retain(|copy| lies_in(copy, &writable));
    Ok((writable, private))
}

/// The memory that a guest gets beyond its image: a quarter of this machine's, within bounds.
pub fn spare_memory() -> u64 {
    let info = rustix::system::sysinfo();
    (info.totalram * u64::from(info.mem_unit) / 4).clamp(512 << 20, 2 << 30) >> 21 << 21
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_needs_a_mount_gets_one() {
        let paths = |text: &str| Vec::from_iter(text.split(' ').map(PathBuf::from));
        let arranged = arrange(paths("/a/b /ab /a /a"), paths("/c /a/x/y /a/x"));
        assert_eq!(arranged.unwrap(), (paths("/a /ab"), paths("/a/x")));
        assert!(arrange(paths("/a/b"), paths("/a")).is_err());
    }
}
