// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A file tree in memory, and its form as an initramfs.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use libc::{S_IFDIR, S_IFLNK, S_IFREG};

use crate::input;

/// Linux's limit on the links followed in one path.
pub const MAX_LINKS: u32 = 40;

/// An entry of the tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    Folder,
    Link(PathBuf),
    /// A copy of this file of the host.
    File(PathBuf),
    Text(String),
    /// Text that may be executed.
    Script(String),
}

/// Nodes by absolute path. No path passes through a link, and folders sort before their content.
#[derive(Debug, Default)]
pub struct Tree(BTreeMap<PathBuf, Node>);

impl Tree {
    /// Adds a node, and the folders above it. It replaces anything but a folder.
    pub fn insert(&mut self, path: impl AsRef<Path>, node: Node) {
        let path = self.resolve(path.as_ref(), node == Node::Folder);
        for folder in path.ancestors().skip(1) {
            self.0.insert(folder.to_owned(), Node::Folder);
        }
        if self.0.get(&path) != Some(&Node::Folder) {
            self.0.insert(path, node);
        }
    }

    /// The node at `path`, which may be a link.
    pub fn get(&self, path: impl AsRef<Path>) -> Option<&Node> {
        self.0.get(&self.resolve(path.as_ref(), false))
    }

    /// Follows the tree's links in `path`, and the one at its end if `follow_last`.
    fn resolve(&self, path: &Path, follow_last: bool) -> PathBuf {
        let read_link = |path: &Path| match self.0.get(path) {
            Some(Node::Link(target)) => Some(target.clone()),
            _ => None,
        };
        match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) if !follow_last => walk(parent, read_link).join(name),
            _ => walk(path, read_link),
        }
    }

    /// The size of the host's files in the tree.
    pub fn file_bytes(&self) -> u64 {
        let size = |node: &Node| match node {
            Node::File(source) => source.metadata().map_or(0, |metadata| metadata.len()),
            _ => 0,
        };
        self.0.values().map(size).fold(0, u64::saturating_add)
    }

    /// Writes the tree as a cpio archive that depends on nothing but the nodes' content and modes.
    pub fn write(&self, out: &mut impl Write) -> Result<()> {
        for (path, node) in &self.0 {
            write_node(out, path, node)
                .with_context(|| format!("cannot copy {}", path.display()))?;
        }
        Ok(())
    }
}

/// Resolves an absolute path as the kernel does, asking `read_link` about each step.
pub fn walk(path: &Path, mut read_link: impl FnMut(&Path) -> Option<PathBuf>) -> PathBuf {
    let mut done = PathBuf::from("/");
    let mut rest = path.to_owned();
    let mut links = 0;
    loop {
        let mut parts = rest.components();
        let mut target = PathBuf::new();
        match parts.next() {
            None => return done,
            Some(Component::CurDir) => {}
            Some(Component::ParentDir) => drop(done.pop()),
            Some(part) => {
                done.push(part);
                if let Some(link) = read_link(&done).filter(|_| links < MAX_LINKS) {
                    links += 1;
                    done.pop();
                    target = link;
                }
            }
        }
        rest = target.join(parts);
    }
}

fn write_node(out: &mut impl Write, path: &Path, node: &Node) -> Result<()> {
    let name = path.to_str().context("its name is not UTF-8")?;
    let mut entry = |mode: u32, len: u64, content: &mut dyn FnMut(&mut dyn Write) -> _| {
        let size = u32::try_from(len).context("an initramfs holds no file of 4 GiB or more")?;
        let header = cpio::NewcBuilder::new(&format!(".{name}")).mode(mode);
        let mut writer = header.write(&mut *out, size);
        let written: io::Result<u64> = content(&mut writer);
        ensure!(written? == len, "it shrank while it was read");
        writer.finish()?;
        Ok(())
    };
    let (mode, mut bytes) = match node {
        Node::Folder => (S_IFDIR | 0o755, &[][..]),
        Node::Link(target) => (S_IFLNK | 0o777, target.as_os_str().as_bytes()),
        Node::Text(text) => (S_IFREG | 0o644, text.as_bytes()),
        Node::Script(text) => (S_IFREG | 0o755, text.as_bytes()),
        Node::File(source) => {
            let file = input::open(source, input::MAX_SIZE)?;
            let metadata = file.metadata()?;
            let mut file = BufReader::with_capacity(256 << 10, file.take(metadata.len()));
            let mode = S_IFREG | metadata.mode() & 0o777;
            return entry(mode, metadata.len(), &mut |to| io::copy(&mut file, to));
        }
    };
    entry(mode, bytes.len() as u64, &mut |to| io::copy(&mut bytes, to))
}
