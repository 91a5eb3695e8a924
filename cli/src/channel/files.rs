// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The working folder as a tar archive. The machine that packs it is not trusted.

use std::fs;
use std::io::{Read, Write};
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use tar::EntryType;
use walkdir::WalkDir;

/// Archives the files, folders and symbolic links in `dir`.
pub fn pack(dir: &Path, out: impl Write) -> Result<()> {
    let mut archive = tar::Builder::new(out);
    archive.follow_symlinks(false);
    archive.sparse(false);
    for entry in WalkDir::new(dir).min_depth(1) {
        let entry = entry?;
        let kind = entry.file_type();
        if kind.is_file() || kind.is_dir() || kind.is_symlink() {
            archive.append_path_with_name(entry.path(), entry.path().strip_prefix(dir)?)?;
        }
    }
    Ok(archive.into_inner()?.flush()?)
}

/// Unpacks an archive into `dir`. It writes nothing outside, and makes no link that leads outside.
pub fn unpack(archive: impl Read, dir: &Path) -> Result<()> {
    let mut left_out = Vec::new();
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        let unpacked = unpack_entry(&mut entry, &name, dir)
            .with_context(|| format!("cannot write {name:?} in {}", dir.display()))?;
        if !unpacked && left_out.len() < 10 {
            left_out.push(name);
        }
    }
    if !left_out.is_empty() {
        log::warn!("left out special files or links that leave --out, including {left_out:?}");
    }
    Ok(())
}

/// Returns whether the entry is of a sort that may be unpacked.
fn unpack_entry(entry: &mut tar::Entry<impl Read>, name: &Path, dir: &Path) -> Result<bool> {
    let mut path = dir.to_owned();
    for (depth, part) in name.components().enumerate() {
        ensure!(is_name(&part), "the name leaves the folder");
        ensure!(depth == 0 || !path.is_symlink(), "a link is in the way");
        path.push(part);
    }
    ensure!(path != dir, "the name is empty");

    match entry.header().entry_type() {
        EntryType::Directory => {
            ensure!(!path.is_symlink(), "a link is in the way");
            fs::create_dir_all(path)?;
        }
        // `unpack` replaces a link that has the same name, and drops set-ID bits.
        EntryType::Regular => drop(entry.unpack(path)?),
        EntryType::Symlink if entry.link_name()?.is_some_and(|to| stays_inside(name, &to)) => {
            entry.unpack(path)?;
        }
        _ => return Ok(false),
    }
    Ok(true)
}

fn is_name(part: &Component) -> bool {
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
    climbs < link.components().count() && parts().skip(climbs).all(|part| is_name(&part))
}
