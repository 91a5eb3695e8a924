// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The cache folder. An entry is complete or absent, whatever interrupts or races its maker.

use std::env;
use std::fs::{self, File, TryLockError};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

/// A folder of entries that are made once.
pub struct Cache(PathBuf);

impl Cache {
    /// `$VM_PMU_CACHE`, or `vm-pmu` in the XDG cache folder.
    pub fn locate() -> Result<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let dir = variable("VM_PMU_CACHE")
            .map(PathBuf::from)
            .or_else(|| Some(Path::new(&variable("XDG_CACHE_HOME")?).join("vm-pmu")))
            .or_else(|| Some(env::home_dir()?.join(".cache/vm-pmu")))
            .context("there is no home folder; set VM_PMU_CACHE")?;
        Ok(Self::at(path::absolute(dir)?))
    }

    /// The cache at an absolute path.
    pub fn at(dir: impl Into<PathBuf>) -> Self {
        Self(dir.into())
    }

    /// Where the entry `name` is or will be.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Returns the entry `name`. If it is absent, `make` first creates a file or folder at the
    /// path that it is given. `make` holds the cache's lock, so it must not ask for an entry.
    pub fn entry(&self, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let entry = self.path(name);
        if entry.exists() {
            return Ok(entry);
        }
        let _lock = self
            .lock()
            .with_context(|| format!("cannot write to the cache {}", self.0.display()))?;
        if !entry.exists() {
            let partial = self.path("partial");
            if partial.exists() {
                fs::remove_dir_all(&partial)?;
            }
            fs::create_dir(&partial)?;
            // The name is new each time, in case a killed maker left a child that still writes.
            let scratch = tempfile::tempdir_in(partial)?;
            let draft = scratch.path().join("entry");
            make(&draft)?;
            rustix::fs::syncfs(File::open(&draft)?)?;
            fs::rename(draft, &entry)?;
        }
        Ok(entry)
    }

    fn lock(&self) -> Result<File> {
        fs::create_dir_all(&self.0)?;
        let file = File::create(self.path("lock"))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                log::info!("waiting for another vm-pmu to fill the cache");
                file.lock()?;
            }
            result => result?,
        }
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::thread;

    use super::*;

    #[test]
    fn racing_callers_make_an_entry_once() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache(dir.path().join("new"));
        let made = AtomicUsize::new(0);
        let make = |path: &Path| {
            made.fetch_add(1, Ordering::Relaxed);
            Ok(fs::write(path, "whole")?)
        };
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    assert_eq!(fs::read(cache.entry("e", make).unwrap()).unwrap(), b"whole")
                });
            }
        });
        assert_eq!(made.into_inner(), 1);
    }

    #[test]
    fn a_failed_or_killed_maker_leaves_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache(dir.path().into());
        fs::create_dir_all(cache.path("partial/killed/entry")).unwrap();
        let failed = cache.entry("e", |path| {
            fs::write(path, "half")?;
            anyhow::bail!("no space")
        });
        assert!(failed.is_err());
        assert!(!cache.path("e").exists());
        assert_eq!(fs::read_dir(cache.path("partial")).unwrap().count(), 0);
    }
}
