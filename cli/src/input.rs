// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Opens files that the user named, which may be anything: a FIFO, a device or far too large.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};

/// Opens a regular file of at most `limit` bytes, a whole number of GiB.
pub fn open(path: &Path, limit: u64) -> Result<File> {
    // Opening comes second, since it would wait for a FIFO's writer or act on a device.
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(
        metadata.len() <= limit,
        "it is larger than {}G",
        limit >> 30
    );
    Ok(File::open(path)?)
}

/// The first bytes of a file, as many as the kernel reads to choose how to run it.
pub fn head(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    // An unreadable file is reported when it is used.
    if let Ok(file) = open(path, u64::MAX) {
        let _ = file.take(256).read_to_end(&mut bytes);
    }
    bytes
}

pub fn is_elf(path: &Path) -> bool {
    head(path).starts_with(&elf::abi::ELFMAGIC)
}
