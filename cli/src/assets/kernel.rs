// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Unpacks kernels and modules once, because an emulated CPU takes seconds to do it at each boot.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use walkdir::{DirEntry, WalkDir};

use super::cache::Cache;
use super::tool::Tool;
use crate::input::{self, is_elf};

/// Room for a vmlinux with all its debugging information.
const MAX_SIZE: u64 = 4 << 30;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// Compression formats by their first bytes.
const DECOMPRESSORS: [(&[u8], Tool); 7] = [
    (b"\x28\xb5\x2f\xfd", Tool::any_version("zstd", "zstd")),
    (b"\xfd7zXZ", Tool::any_version("xz", "xz-utils")),
    (b"\x5d\0\0", Tool::any_version("xz", "xz-utils")),
    (GZIP_MAGIC, Tool::any_version("gzip", "gzip")),
    (b"\x02\x21\x4c\x18", Tool::any_version("lz4", "lz4")),
    (b"BZh", Tool::any_version("bzip2", "bzip2")),
    (b"\x89LZO", Tool::any_version("lzop", "lzop")),
];

/// The bzImage in an unpacked kernel package. Newer ones keep it with the modules.
pub fn image_in(root: &Path) -> Result<PathBuf> {
    let walk = |folder| WalkDir::new(root.join(folder)).max_depth(2);
    let files = ["boot", "usr/lib/modules"].into_iter().flat_map(walk);
    files
        .flatten()
        .find(|entry| entry.file_name().as_encoded_bytes().starts_with(b"vmlinuz"))
        .map(DirEntry::into_path)
        .with_context(|| format!("{} lacks a kernel; delete it", root.display()))
}

/// Returns `image` if it is a vmlinux, and the vmlinux within it if it is a bzImage.
pub fn vmlinux(image: &Path) -> Result<PathBuf> {
    uncompressed(image, bzimage_payload)
        .with_context(|| format!("cannot use the kernel {}", image.display()))
}

/// Returns a module, uncompressed.
pub fn module(file: &Path) -> Result<PathBuf> {
    uncompressed(file, |file| Some(0..file.metadata().ok()?.len()))
}

/// Returns `file` if it is ELF, or else a cached copy of its `payload`, decompressed.
fn uncompressed(file: &Path, payload: fn(&File) -> Option<Range<u64>>) -> Result<PathBuf> {
    let mut source = input::open(file, MAX_SIZE)?;
    let metadata = source.metadata()?;
    if is_elf(file) {
        return Ok(file.to_owned());
    }
    let mut key = DefaultHasher::new();
    (
        fs::canonicalize(file)?,
        metadata.len(),
        metadata.modified()?,
    )
        .hash(&mut key);
    (metadata.ctime(), metadata.ctime_nsec()).hash(&mut key);
    let name = format!("elf-{:016x}", key.finish());
    let cache = Cache::locate()?;
    if cache.path(&name).exists() {
        return Ok(cache.path(&name));
    }

    let payload = payload(&source).context("it is neither a bzImage nor a vmlinux")?;
    let start = bytes_at::<8>(&source, payload.start).unwrap_or_default();
    let (_, tool) = DECOMPRESSORS
        .iter()
        .find(|(magic, _)| start.starts_with(magic))
        .context("its compression is unknown")?;
    let program = tool.find(None);
    let program = program.with_context(|| format!("install {} to unpack it", tool.name))?;
    cache.entry(&name, |draft| {
        let mut input = tempfile::tempfile_in(cache.path(""))?;
        source.seek(SeekFrom::Start(payload.start))?;
        io::copy(&mut source.take(payload.end - payload.start), &mut input)?;
        input.rewind()?;
        let mut command = program.command();
        let mut child = command
            .arg("-dc")
            .stdin(input)
            .stdout(Stdio::piped())
            .spawn()?;
        // The pipe then closes, so a stream that is longer fails.
        let output = child.stdout.take().context("no pipe")?;
        io::copy(&mut output.take(MAX_SIZE), &mut File::create(draft)?)?;
        let unpacked = child.wait()?.success() && is_elf(draft);
        ensure!(unpacked, "{} could not unpack it", tool.name);
        Ok(())
    })
}

fn bytes_at<const N: usize>(file: &File, offset: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).ok()?;
    Some(bytes)
}

/// Where a bzImage has the compressed vmlinux. See "The Linux/x86 Boot Protocol".
fn bzimage_payload(image: &File) -> Option<Range<u64>> {
    const SETUP_SECTS: u64 = 0x1f1;
    const HEADER: u64 = 0x202;
    const PAYLOAD_OFFSET: u64 = 0x248;
    const PAYLOAD_LENGTH: u64 = 0x24c;

    let number = |at| Some(u64::from(u32::from_le_bytes(bytes_at(image, at)?)));
    bytes_at(image, HEADER).filter(|magic| magic == b"HdrS")?;
    let [sectors] = bytes_at(image, SETUP_SECTS)?;
    let start = (u64::from(sectors) + 1) * 512 + number(PAYLOAD_OFFSET)?;
    // The last four bytes give the unpacked size. Only in gzip are they part of the stream.
    let size = start + number(PAYLOAD_LENGTH)?.checked_sub(4)?;
    bytes_at::<4>(image, size)?;
    let is_gzip = bytes_at::<2>(image, start)? == GZIP_MAGIC;
    Some(start..if is_gzip { size + 4 } else { size })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn payload_of(image: &[u8]) -> Option<Vec<u8>> {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(image, 0).unwrap();
        let range = bzimage_payload(&file)?;
        Some(image[range.start as usize..range.end as usize].to_vec())
    }

    fn bzimage(payload: &[u8]) -> Vec<u8> {
        let mut image = vec![0; 3 * 512 + 16];
        image[0x1f1] = 2;
        image[0x202..0x206].copy_from_slice(b"HdrS");
        image[0x248] = 16;
        image[0x24c] = payload.len() as u8;
        [&image, payload, b"trailer"].concat()
    }

    #[test]
    fn only_gzip_keeps_the_size() {
        assert_eq!(payload_of(&bzimage(b"BZh-SIZE")).unwrap(), b"BZh-");
        assert_eq!(
            payload_of(&bzimage(b"\x1f\x8bSIZE")).unwrap(),
            b"\x1f\x8bSIZE"
        );
    }

    #[test]
    fn a_truncated_image_has_no_payload() {
        let image = bzimage(b"BZh-SIZE");
        for len in 0..image.len() - b"trailer".len() {
            assert_eq!(payload_of(&image[..len]), None, "{len}");
        }
    }

    #[test]
    fn another_kind_of_file_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let error = format!("{:#}", vmlinux(file.path()).unwrap_err());
        assert!(
            error.ends_with("neither a bzImage nor a vmlinux"),
            "{error}"
        );
    }
}
