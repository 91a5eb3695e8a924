// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Unpacks a machine's working folder into `--out`. The machine is not trusted.
//!
//! Nothing is written outside, and no link leads outside. A file replaces an older file or link,
//! whole or not at all. Where anything else has its name, it gets another.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rustix::fs::{Access, access};
use tar::{Entry, EntryType};
use tempfile::NamedTempFile;

/// How many names of each sort are reported.
const NAMED: usize = 10;
/// How much of a name leaves room for a suffix.
const STEM: usize = 230;

/// What did not go as it should.
#[derive(Debug, Default)]
pub struct Troubles {
    /// The first of them, in words.
    pub named: Vec<String>,
    pub count: usize,
}

impl Troubles {
    fn add(&mut self, trouble: String) {
        self.count += 1;
        if self.named.len() < NAMED {
            self.named.push(trouble);
        }
    }
}

/// Unpacks every whole entry that it can into `dir`. Unless the archive is `complete`, its end may
/// be anywhere.
pub fn unpack(archive: impl Read + Seek, complete: bool, dir: &Path) -> Troubles {
    let mut folder = Folder {
        dir,
        moved: HashMap::new(),
        written: HashSet::new(),
        last_number: 0,
        left_out: Vec::new(),
        troubles: Troubles::default(),
    };
    if let (Err(error), true) = (folder.add_all(archive), complete) {
        let trouble = format!("cannot read the rest of the files: {error:#}");
        folder.troubles.add(trouble);
    }
    let left_out = folder.left_out;
    if !left_out.is_empty() {
        log::warn!("left out special files or links that leave --out, including {left_out:?}");
    }
    folder.troubles
}

struct Folder<'a> {
    dir: &'a Path,
    /// The folders that got another name, by the path that they would have had.
    moved: HashMap<PathBuf, PathBuf>,
    /// The device and inode of what this archive brought, which none of its entries may replace.
    written: HashSet<(u64, u64)>,
    /// The number in the latest other name.
    last_number: u64,
    left_out: Vec<PathBuf>,
    troubles: Troubles,
}

impl Folder<'_> {
    fn add_all(&mut self, mut archive: impl Read + Seek) -> Result<()> {
        let len = archive.seek(SeekFrom::End(0))?;
        archive.rewind()?;
        for entry in tar::Archive::new(archive).entries()? {
            let mut entry = entry?;
            let name = entry.path()?.into_owned();
            let end = entry.raw_file_position().saturating_add(entry.size());
            ensure!(end <= len, "{name:?} is cut short");
            if let Err(error) = self.add(&mut entry, &name) {
                let (dir, cause) = (self.dir.display(), error.root_cause());
                let trouble = format!("cannot write {name:?} in {dir}: {cause}");
                self.troubles.add(trouble);
            }
        }
        Ok(())
    }

    fn add(&mut self, entry: &mut Entry<impl Read>, name: &Path) -> Result<()> {
        let is_inside = name.components().all(is_name);
        ensure!(is_inside, "the name leaves the folder");
        let is_link = match entry.header().entry_type() {
            EntryType::Directory => return self.make_folders(name).map(drop),
            EntryType::Regular => false,
            EntryType::Symlink if entry.link_name()?.is_some_and(|to| stays_inside(name, &to)) => {
                true
            }
            _ => {
                let has_room = self.left_out.len() < NAMED;
                self.left_out.extend(has_room.then(|| name.to_owned()));
                return Ok(());
            }
        };
        let (Some(parent), Some(last)) = (name.parent(), name.file_name()) else {
            bail!("the name is empty");
        };
        let parent = self.make_folders(parent)?;
        let draft = NamedTempFile::new_in(&parent)?.into_temp_path();
        // This drops set-ID bits.
        entry.unpack(&draft)?;

        let path = parent.join(last);
        let may_replace = path.symlink_metadata().ok().is_none_or(|old| {
            let is_alike = old.is_symlink() || old.is_file() && !is_link;
            is_alike && !self.written.contains(&(old.dev(), old.ino()))
        });
        if may_replace && fs::rename(&draft, &path).is_ok() {
            return self.remember(&path);
        }
        self.elsewhere(&path, |other| fs::rename(&draft, other))
            .map(drop)
    }

    /// Returns the place of the archive's folder `name`, which no link leads to.
    fn make_folders(&mut self, name: &Path) -> Result<PathBuf> {
        let mut path = self.dir.to_owned();
        for part in name {
            path.push(part);
            let is_writable = || access(&path, Access::WRITE_OK | Access::EXEC_OK).is_ok();
            let is_free = |old: &fs::Metadata| !self.written.contains(&(old.dev(), old.ino()));
            match (self.moved.get(&path), path.symlink_metadata()) {
                (Some(other), _) => path = other.clone(),
                (None, Err(_)) => fs::create_dir(&path)?,
                (None, Ok(old)) if old.is_dir() && is_free(&old) && is_writable() => {}
                (None, Ok(_)) => {
                    let other = self.elsewhere(&path, |other| fs::create_dir(other))?;
                    self.moved.insert(path, other.clone());
                    path = other;
                }
            }
        }
        Ok(path)
    }

    /// Has `make` create what belongs at `path` under a name that is free, and returns that.
    fn elsewhere(
        &mut self,
        path: &Path,
        make: impl FnOnce(&Path) -> std::io::Result<()>,
    ) -> Result<PathBuf> {
        let name = path.file_name().unwrap_or_default().as_bytes();
        let other = loop {
            self.last_number += 1;
            let mut other = OsString::from(OsStr::from_bytes(&name[..name.len().min(STEM)]));
            other.push(format!(".new-{}", self.last_number));
            let other = path.with_file_name(other);
            if other.symlink_metadata().is_err() {
                break other;
            }
        };
        make(&other)?;
        self.remember(&other)?;
        let why = match path.symlink_metadata() {
            Ok(_) => "is in the way",
            Err(_) => "is no possible name",
        };
        let trouble = format!("{path:?} {why}, so the new one is {other:?}");
        self.troubles.add(trouble);
        Ok(other)
    }

    fn remember(&mut self, path: &Path) -> Result<()> {
        let new = path.symlink_metadata()?;
        self.written.insert((new.dev(), new.ino()));
        Ok(())
    }
}

fn is_name(part: Component) -> bool {
    matches!(part, Component::Normal(_))
}

/// Whether a link stays in the folder. Its target may climb only at the start, because after
/// another link `..` could lead anywhere.
fn stays_inside(link: &Path, target: &Path) -> bool {
    let parts = || {
        target
            .components()
            .filter(|&part| part != Component::CurDir)
    };
    let climbs = parts().take_while(|&part| part == Component::ParentDir);
    let climbs = climbs.count();
    climbs < link.components().count() && parts().skip(climbs).all(is_name)
}
