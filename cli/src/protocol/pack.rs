// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Packs the working folder as a tar archive.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use walkdir::{DirEntry, WalkDir};

/// Archives the files, folders and symbolic links in `dir`. Returns why the first that had to be
/// left out was.
pub fn pack(dir: &Path, out: impl Write) -> Result<Option<anyhow::Error>> {
    let mut archive = tar::Builder::new(out);
    archive.follow_symlinks(false);
    archive.sparse(false);
    let mut append = |entry: Result<DirEntry, walkdir::Error>| -> Result<()> {
        let entry = entry?;
        let kind = entry.file_type();
        if kind.is_file() || kind.is_dir() || kind.is_symlink() {
            archive.append_path_with_name(entry.path(), entry.path().strip_prefix(dir)?)?;
        }
        Ok(())
    };
    let mut first_error = None;
    for entry in WalkDir::new(dir).min_depth(1) {
        first_error = first_error.or(append(entry).err());
    }
    archive.into_inner()?.flush()?;
    Ok(first_error)
}
