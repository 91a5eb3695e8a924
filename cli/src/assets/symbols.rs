// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps the symbols of the guests' kernels, for reading recordings on the host.
//!
//! Debian's kernels are stripped, so only a guest can list them. The first guest of each kernel does
//! so before its command runs. They hold for all, as our VMM always loads a kernel at one address.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::{env, io};

use anyhow::{Context, Result};
use elf::ElfStream;
use elf::abi::PT_NOTE;
use elf::endian::LittleEndian;
use elf::note::Note;

use super::cache::Cache;

/// The cache's entry is this, and then the kernel's build ID.
const PREFIX: &str = "kallsyms-";

fn build_id(vmlinux: &Path) -> Option<String> {
    let mut elf = ElfStream::<LittleEndian, _>::open_stream(File::open(vmlinux).ok()?).ok()?;
    let notes = *elf
        .segments()
        .iter()
        .find(|segment| segment.p_type == PT_NOTE)?;
    elf.segment_data_as_notes(&notes)
        .ok()?
        .find_map(|note| match note {
            Note::GnuBuildId(id) => Some(id.0.iter().map(|byte| format!("{byte:02x}")).collect()),
            _ => None,
        })
}

/// A function that keeps the text of `/proc/kallsyms` for a kernel, unless that has been done.
pub fn keeper(vmlinux: &Path) -> Option<impl FnOnce(&[u8]) + Send + use<>> {
    let (cache, name) = (
        Cache::locate().ok()?,
        PREFIX.to_owned() + &build_id(vmlinux)?,
    );
    (!cache.path(&name).exists()).then_some(move |symbols: &[u8]| {
        if let Err(error) = cache.entry(&name, |draft| Ok(fs::write(draft, symbols)?)) {
            log::debug!("cannot keep the kernel's symbols: {error:#}");
        }
    })
}

/// Links all that have been kept into `~/.debug`, where perf looks them up by their build IDs.
pub fn show_to_perf() -> Result<()> {
    let Ok(entries) = fs::read_dir(Cache::locate()?.path("")) else {
        return Ok(());
    };
    for entry in entries {
        let entry = entry?;
        if let Some(id) = entry
            .file_name()
            .to_str()
            .and_then(|name| name.strip_prefix(PREFIX))
        {
            let home = env::home_dir().context("there is no home folder")?;
            let folder = home.join(".debug/[kernel.kallsyms]").join(id);
            let link = folder.join("kallsyms");
            if !link.exists() {
                fs::create_dir_all(folder)?;
                // It may lead to a cache that is gone.
                let _ = fs::remove_file(&link);
                match symlink(entry.path(), link) {
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                    result => result?,
                }
            }
        }
    }
    Ok(())
}
