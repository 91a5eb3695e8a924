// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What an executable file needs in order to start: libraries, or a script's interpreter.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use elf::ElfStream;
use elf::abi::{DT_NEEDED, EM_X86_64, PT_INTERP};
use elf::endian::LittleEndian;

use crate::assets::{Program, output_of};
use crate::input::head;

/// The loader that the x86-64 ABI names.
pub const STANDARD_LOADER: &str = "/lib64/ld-linux-x86-64.so.2";

/// The loader and the shared libraries of an executable or a library, as that loader finds them.
pub fn libraries(program: &Program) -> Result<Vec<PathBuf>> {
    let Some(loader) = loader(&program.path) else {
        return Ok(Vec::new());
    };
    // Listing runs the loader here, and a file meant for the guest may name any program as one.
    let is_system = [
        "/lib",
        "/lib32",
        "/lib64",
        "/usr",
        "/nix/store",
        "/gnu/store",
    ]
    .map(|dir| loader.starts_with(dir));
    let name = loader.file_name().unwrap_or_default();
    let trusted = is_system.contains(&true)
        && name.as_bytes().starts_with(b"ld-")
        && !loader.iter().any(|part| part == "..");
    let own = program.own_loader();
    let mut command = program.loader_command(match &own {
        Some(own) => own,
        None if trusted => &loader,
        None => Path::new(STANDARD_LOADER),
    });
    let listing = output_of(command.arg("--list").arg(&program.path))
        .with_context(|| format!("cannot find the libraries of {}", program.path.display()))?;
    Ok(parse_listing(&listing)
        .chain([own.unwrap_or(loader)])
        .collect())
}

/// The dynamic loader for an ELF file that needs one.
fn loader(path: &Path) -> Option<PathBuf> {
    let file = File::open(path).ok()?;
    let mut elf = ElfStream::<LittleEndian, _>::open_stream(&file).ok()?;
    if let Some(segment) = elf.segments().iter().find(|s| s.p_type == PT_INTERP) {
        let mut name = vec![0; segment.p_filesz.min(libc::PATH_MAX as u64) as usize];
        file.read_exact_at(&mut name, segment.p_offset).ok()?;
        return Some(OsStr::from_bytes(name.strip_suffix(b"\0")?).into());
    }
    let is_native = elf.ehdr.e_machine == EM_X86_64;
    let has_needs = elf.dynamic().ok()??.iter().any(|d| d.d_tag == DT_NEEDED);
    (is_native && has_needs).then(|| STANDARD_LOADER.into())
}

/// The paths in lines such as `libc.so.6 => /lib/libc.so.6 (0x7f00)`.
fn parse_listing(listing: &str) -> impl Iterator<Item = PathBuf> {
    listing.lines().filter_map(|line| {
        let (line, _address) = line.trim_start().rsplit_once(" (0x")?;
        let path = line.split_once(" => ").map_or(line, |(_, path)| path);
        path.contains('/').then(|| path.into())
    })
}

/// The programs that a script's first line starts: the interpreter, then any that `env` looks up.
pub fn interpreters(path: &Path) -> Vec<PathBuf> {
    parse_shebang(&String::from_utf8_lossy(&head(path)))
}

fn parse_shebang(head: &str) -> Vec<PathBuf> {
    let line = head.strip_prefix("#!").and_then(|rest| rest.lines().next());
    let mut words = line.unwrap_or_default().split_whitespace();
    let Some(first) = words.next().filter(|word| word.starts_with('/')) else {
        return Vec::new();
    };
    let is_program = |word: &&str| !word.starts_with('-') && !word.contains('=');
    let second = words.find(is_program).filter(|_| first.ends_with("/env"));
    [first].into_iter().chain(second).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listings_may_have_spaces() {
        let listing = "\tlinux-vdso.so.1 (0x7f01)\n\tlibl.so => /a (b)/libl.so (0x7f02)\n\
        \t/lib64/ld-linux-x86-64.so.2 (0x7f03)\n";
        let paths: Vec<_> = parse_listing(listing).collect();
        assert_eq!(paths, ["/a (b)/libl.so", STANDARD_LOADER].map(Path::new));
    }

    #[test]
    fn scripts_name_their_interpreters() {
        for (head, expected) in [
            ("#! /bin/bash -e x\nls", &["/bin/bash"][..]),
            (
                "#!/usr/bin/env -S A=1 perl -w\r\n",
                &["/usr/bin/env", "perl"],
            ),
            ("#![no_std]\n", &[]),
            ("ls\n#!/bin/sh\n", &[]),
        ] {
            let expected: Vec<_> = expected.iter().map(Path::new).collect();
            assert_eq!(parse_shebang(head), expected);
        }
    }
}
