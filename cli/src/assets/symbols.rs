// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps the symbols of the guests' kernels, for reading recordings on the host.
//!
//! Debian's kernels are stripped, so only a guest can list them. The first guest of each kernel does
//! so before its command runs. They hold for all, as our VMM always loads a kernel at one address.
//!
//! They are kept as a vmlinux, since perf 7.3 takes the host's own `/proc/kallsyms` over a saved one.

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
use super::symtab::with_symbols;

/// The cache's entry is this, and then the kernel's build ID.
const PREFIX: &str = "vmlinux-";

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

/// A function that keeps a kernel with the symbols of its `/proc/kallsyms`, unless that has been done.
pub fn keeper(vmlinux: &Path) -> Option<impl FnOnce(&[u8]) + Send + use<>> {
    let (cache, name) = (
        Cache::locate().ok()?,
        PREFIX.to_owned() + &build_id(vmlinux)?,
    );
    let vmlinux = vmlinux.to_owned();
    (!cache.path(&name).exists()).then_some(move |kallsyms: &[u8]| {
        let make = |draft: &Path| {
            let mut elf = ElfStream::<LittleEndian, _>::open_stream(File::open(&vmlinux)?)?;
            if elf.section_header_by_name(".symtab")?.is_some() {
                return Ok(symlink(vmlinux.canonicalize()?, draft)?);
            }
            Ok(fs::write(
                draft,
                with_symbols(fs::read(&vmlinux)?, &String::from_utf8_lossy(kallsyms))?,
            )?)
        };
        if let Err(error) = cache.entry(&name, make) {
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
        if let Some((first, rest)) = entry
            .file_name()
            .to_str()
            .and_then(|name| name.strip_prefix(PREFIX)?.split_at_checked(2))
        {
            let home = env::home_dir().context("there is no home folder")?;
            let folder = home.join(".debug/.build-id").join(first);
            let link = folder.join(rest);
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
