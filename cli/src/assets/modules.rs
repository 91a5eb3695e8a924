// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Finds a kernel's modules, and the order in which they load.
//!
//! A package that was only unpacked has no `modules.dep`, so each module is asked what it needs.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use elf::ElfStream;
use elf::endian::LittleEndian;
use walkdir::WalkDir;

use super::kernel;

/// A module, uncompressed.
#[derive(Debug, PartialEq, Eq)]
pub struct Module {
    pub name: String,
    pub file: PathBuf,
}

/// The `wanted` modules and those that they need, in loading order. The kernel `ROOT/boot/vmlinuz-V`
/// has them in `ROOT/lib/modules/V`, and so has one in that folder. Any may be built in.
pub fn beside(image: &Path, wanted: &[&str]) -> Result<Vec<Module>> {
    let image = fs::canonicalize(image)?;
    let root = image.ancestors().nth(2).unwrap_or(Path::new("/"));
    let name = image.file_name().unwrap_or_default().to_string_lossy();
    let folders = match name.split_once('-') {
        Some((_, version)) => ["lib", "usr/lib"]
            .map(|lib| root.join(format!("{lib}/modules/{version}")))
            .to_vec(),
        None if root.ends_with("modules") => vec![image.with_file_name("")],
        None => Vec::new(),
    };

    // Later folders win, so `updates` overrides `kernel`.
    let walk = |folder| WalkDir::new(folder).sort_by_file_name();
    let files = folders.into_iter().flat_map(walk).flatten();
    let named = files.filter_map(|file| {
        let (name, suffix) = file.file_name().to_str()?.split_once(".ko")?;
        let known = ["", ".xz", ".zst", ".gz"].contains(&suffix);
        known.then(|| (name.replace('-', "_"), file.path().to_owned()))
    });
    let (mut unloaded, mut order) = (named.collect(), Vec::new());
    for name in wanted {
        add(name, &mut unloaded, &mut order)?;
    }
    Ok(order)
}

/// Moves a module from `unloaded` to `order`, after those that it needs.
fn add(name: &str, unloaded: &mut HashMap<String, PathBuf>, order: &mut Vec<Module>) -> Result<()> {
    let Some((name, file)) = unloaded.remove_entry(&name.replace('-', "_")) else {
        return Ok(());
    };
    let cannot_use = || format!("cannot use the module {}", file.display());
    let module = kernel::module(&file).with_context(cannot_use)?;
    for needed in dependencies(&module).with_context(cannot_use)?.split(',') {
        add(needed, unloaded, order)?;
    }
    order.push(Module { name, file: module });
    Ok(())
}

/// The names of the modules that a module needs, between commas.
fn dependencies(module: &Path) -> Result<String> {
    let mut elf = ElfStream::<LittleEndian, _>::open_stream(File::open(module)?)?;
    let section = elf.section_header_by_name(".modinfo")?.copied();
    let (info, _) = elf.section_data(&section.context("it has no .modinfo")?)?;
    let mut fields = info.split(|&byte| byte == 0);
    let names = fields.find_map(|field| field.strip_prefix(b"depends="));
    Ok(String::from_utf8_lossy(names.unwrap_or_default()).into_owned())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::assets::program::output_of;

    #[test]
    fn modules_are_found_beside_the_kernel_in_loading_order() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        let folder = root.join("usr/lib/modules/7.3-x");
        let module = |(name, depends)| {
            let (source, file) = (root.join("module.s"), folder.join(name));
            let text = format!(".section .modinfo\n.asciz \"a=b\", \"depends={depends}\"\n");
            fs::write(&source, text).unwrap();
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            output_of(Command::new("as").arg(source).arg("-o").arg(&file)).unwrap();
            file
        };
        module(("kernel/x86/kvm-intel.ko", "kvm"));
        let expected = [
            ("kernel/moved/new_helper.ko", ""),
            ("kernel/x86/kvm.ko", "new-helper,built_in"),
            ("kernel/x86/kvm-amd.ko", "kvm,new-helper"),
        ]
        .map(module);
        fs::create_dir(root.join("boot")).unwrap();
        for image in [root.join("boot/vmlinuz-7.3-x"), folder.join("vmlinuz")] {
            fs::write(&image, "").unwrap();
            assert_eq!(kernel::image_in(&root).unwrap(), image);
            let modules = beside(&image, &["built_in", "kvm_amd"]).unwrap();
            assert_eq!(
                Vec::from_iter(modules.into_iter().map(|module| module.file)),
                expected
            );
            fs::remove_file(image).unwrap();
        }
    }
}
