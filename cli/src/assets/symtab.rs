// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Gives a stripped vmlinux a symbol table: chapter 4 of the System V ABI.

use anyhow::{Context, Result};
use elf::ElfBytes;
use elf::abi::{SHF_ALLOC, SHT_STRTAB, SHT_SYMTAB, STB_GLOBAL, STB_LOCAL, STT_FUNC, STT_OBJECT};
use elf::endian::LittleEndian;

const SECTION_SIZE: usize = 64;
const SYMBOL_SIZE: u64 = 24;
/// Where the file's header has `e_shoff`, and `e_shnum` followed by `e_shstrndx`.
const SECTIONS_AT: usize = 0x28;
const SECTION_COUNT_AT: usize = 0x3c;

fn pair(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// Appends `bytes` to the file at a multiple of 8, and returns that offset.
fn append(file: &mut Vec<u8>, bytes: &[u8]) -> u64 {
    file.resize(file.len().next_multiple_of(8), 0);
    file.extend(bytes);
    (file.len() - bytes.len()) as u64
}

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Returns `vmlinux` with the symbols of `kallsyms`, whose lines are an address, a type and a name.
pub fn with_symbols(mut vmlinux: Vec<u8>, kallsyms: &str) -> Result<Vec<u8>> {
    let elf = ElfBytes::<LittleEndian>::minimal_parse(&vmlinux)?;
    let sections = Vec::from_iter(elf.section_headers().context("it has no sections")?);
    let old_names = sections
        .get(usize::from(elf.ehdr.e_shstrndx))
        .context("it has no section names")?;
    // One table holds the names of both sections and symbols.
    let mut names = elf.section_data(old_names)?.0.to_vec();
    let mut add_name = |name: &str| {
        names.extend([name.as_bytes(), b"\0"].concat());
        (names.len() - name.len() - 1) as u32
    };
    let mut symbol = |line: &str| {
        let [address, kind, name] = Vec::from_iter(line.split_whitespace())[..] else {
            return None;
        };
        let address = u64::from_str_radix(address, 16).ok()?;
        let section = sections.iter().position(|section| {
            section.sh_flags & u64::from(SHF_ALLOC) != 0
                && address.wrapping_sub(section.sh_addr) < section.sh_size
        })?;
        let binding = if kind == kind.to_lowercase() {
            STB_LOCAL
        } else {
            STB_GLOBAL
        };
        let kind = if "tTwW".contains(kind) {
            STT_FUNC
        } else {
            STT_OBJECT
        };
        let info = (section as u32) << 16 | u32::from(binding << 4 | kind);
        Some((binding, [pair(add_name(name), info), address, 0]))
    };
    // The first symbol is null, and local ones precede the others.
    let mut symbols = vec![(STB_LOCAL, [0; 3])];
    symbols.extend(kallsyms.lines().filter_map(&mut symbol));
    symbols.sort_by_key(|(binding, _)| *binding);
    let locals = symbols.partition_point(|(binding, _)| *binding == STB_LOCAL) as u32;
    let symbols = bytes_of(&Vec::from_iter(
        symbols.into_iter().flat_map(|(_, words)| words),
    ));

    let (count, [symtab, strtab]) = (sections.len(), [".symtab", ".strtab"].map(add_name));
    let mut headers = vmlinux[elf.ehdr.e_shoff as usize..][..count * SECTION_SIZE].to_vec();
    for (name_and_type, bytes, link_and_info, entry) in [
        (
            pair(symtab, SHT_SYMTAB),
            symbols,
            pair(count as u32 + 1, locals),
            SYMBOL_SIZE,
        ),
        (pair(strtab, SHT_STRTAB), names, 0, 0),
    ] {
        let (offset, size) = (append(&mut vmlinux, &bytes), bytes.len() as u64);
        headers.extend(bytes_of(&[
            name_and_type,
            0,
            0,
            offset,
            size,
            link_and_info,
            1,
            entry,
        ]));
    }
    let offset = append(&mut vmlinux, &headers);
    vmlinux[SECTIONS_AT..][..8].copy_from_slice(&offset.to_le_bytes());
    let numbers = [count + 2, count + 1].map(|number| (number as u16).to_le_bytes());
    vmlinux[SECTION_COUNT_AT..][..4].copy_from_slice(numbers.as_flattened());
    Ok(vmlinux)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;
    use crate::assets::program::output_of;

    #[test]
    fn nm_reads_back_the_symbols_that_a_stripped_program_was_given() {
        let dir = tempfile::tempdir().unwrap();
        let run =
            |script| output_of(Command::new("sh").args(["-ec", script]).current_dir(&dir)).unwrap();
        let source = ".globl _start\n_start: nop\nlocal: nop\n.data\nvalue: .byte 1, 2\n";
        fs::write(dir.path().join("a.s"), source).unwrap();
        let listed = run(
            "as a.s -o a.o; ld a.o -o a; nm a | grep -E '_start$|local|value' | grep -v bss; strip a",
        );
        let path = dir.path().join("a");
        let kallsyms = format!("{listed}ffffffffc0000000 t in_module\t[name]\n");
        fs::write(
            &path,
            with_symbols(fs::read(&path).unwrap(), &kallsyms).unwrap(),
        )
        .unwrap();
        assert_eq!((listed.lines().count(), run("nm a")), (3, listed));
    }
}
