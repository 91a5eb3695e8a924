// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The files that the guest knows, by the numbers that FUSE calls node IDs.
//!
//! A guest may know more files than a process can hold open. So a node keeps only its place, and is
//! found anew for each request, one name at a time. No step follows a symbolic link or leads to a
//! parent, and so no request can leave the roots.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::hidden::hides;
use crate::descriptor::{locate, path_of};

pub type Id = u64;

/// FUSE's number for the root. Among the folders, the two streams follow it, and then the folders.
pub const ROOT: Id = 1;
pub const STDOUT: Id = 2;
pub const STDERR: Id = 3;
const FIRST_FOLDER: Id = 4;

/// More than a guest with 4 GiB can remember.
const MAX_NODES: usize = 1 << 22;
/// A path has room for no more names. It also ends a circle that renames on the host have made.
const MAX_DEPTH: usize = 2048;

/// A folder, and a name in it.
type Place = (Id, CString);

/// What tells files apart. In the tree each place has its own node, so that an old one's loss
/// affects no other. Where the guest writes, hard links must share their cached content.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    inode: (u64, u64),
    place: Option<Place>,
}

struct Node {
    key: Key,
    place: Place,
    /// How often the guest has been given it, less those that it has forgotten.
    lookups: u64,
    /// It shows as an empty folder.
    hidden: bool,
    /// A root, or a file that has lost its name.
    held: Option<Arc<File>>,
    /// One of the guest's handles, which reaches the file wherever the host has moved it.
    open: Weak<File>,
}

pub struct Nodes {
    writable: bool,
    nodes: HashMap<Id, Node>,
    ids: HashMap<Key, Id>,
    handles: HashMap<u64, Arc<File>>,
    /// The IDs below this are never forgotten.
    fixed: Id,
    next: u64,
    /// The descriptors in handles and in nodes that have lost their name, and the limit on them.
    descriptors: usize,
    max_descriptors: usize,
}

fn inode_of(file: &File) -> io::Result<(u64, u64)> {
    file.metadata()
        .map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Passes only a single name that leads down.
pub fn checked(name: &CStr) -> io::Result<&CStr> {
    match name.to_bytes() {
        b"" | b"." | b".." => Err(Errno::INVAL.into()),
        bytes if bytes.contains(&b'/') => Err(Errno::INVAL.into()),
        _ => Ok(name),
    }
}

/// A descriptor that names an entry of `folder`, and not what a link there points to.
fn child(folder: &File, name: &CStr) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let open = |flags| openat(folder, name, flags, Mode::empty());
    // Only a request for a folder triggers an automount.
    match open(flags | OFlags::DIRECTORY) {
        Err(Errno::NOTDIR) => Ok(open(flags)?.into()),
        result => Ok(result?.into()),
    }
}

impl Nodes {
    pub fn tree(root: &Path) -> Result<Self> {
        Self::with_roots(false, ROOT, &[root.to_owned()])
    }

    pub fn folders(folders: &[PathBuf]) -> Result<Self> {
        Self::with_roots(true, FIRST_FOLDER, folders)
    }

    fn with_roots(writable: bool, first: Id, roots: &[PathBuf]) -> Result<Self> {
        let mut nodes = HashMap::new();
        for (id, root) in (first..).zip(roots) {
            let file = locate(root).with_context(|| format!("cannot open {}", root.display()))?;
            let (inode, place) = (inode_of(&file)?, None);
            let node = Node {
                key: Key { inode, place },
                place: Place::default(),
                lookups: 0,
                hidden: false,
                held: Some(file.into()),
                open: Weak::new(),
            };
            nodes.insert(id, node);
        }
        let fixed = first + roots.len() as Id;
        // The other half is the VMM's.
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
        Ok(Self {
            writable,
            nodes,
            ids: HashMap::new(),
            handles: HashMap::new(),
            fixed,
            next: fixed,
            descriptors: 0,
            max_descriptors: limit as usize,
        })
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether `id` is a folder that lists nothing of the host's.
    pub fn is_blank(&self, id: Id) -> bool {
        self.writable && id == ROOT || self.nodes.get(&id).is_some_and(|node| node.hidden)
    }

    pub fn is_stream(&self, id: Id) -> bool {
        self.writable && matches!(id, STDOUT | STDERR)
    }

    /// Finds the file that `id` stands for.
    pub fn file(&self, mut id: Id) -> io::Result<Arc<File>> {
        let mut way = Vec::new();
        let mut file = loop {
            if self.is_blank(id) || self.is_stream(id) {
                return Err(Errno::ACCESS.into());
            }
            let node = self.nodes.get(&id).filter(|_| way.len() < MAX_DEPTH);
            let node = node.ok_or(Errno::STALE)?;
            if let Some(file) = node.held.clone().or_else(|| node.open.upgrade()) {
                break file;
            }
            way.push(node);
            id = node.place.0;
        };
        for node in way.into_iter().rev() {
            // On ESTALE, Linux looks the path up again.
            file = child(&file, &node.place.1).map_err(stale_if_gone)?.into();
            if inode_of(&file)? != node.key.inode {
                return Err(Errno::STALE.into());
            }
        }
        Ok(file)
    }

    /// The same, for a change.
    pub fn file_to_change(&self, id: Id) -> io::Result<Arc<File>> {
        match self.writable {
            true => self.file(id),
            false => Err(Errno::ROFS.into()),
        }
    }

    /// Gives the guest the entry `name` of a folder.
    pub fn look_up(&mut self, parent: Id, name: &CStr) -> io::Result<Id> {
        if self.is_blank(parent) {
            return Ok(self.fixed_entry(parent, name).ok_or(Errno::NOENT)?);
        }
        let file = child(&*self.file(parent)?, checked(name)?)?;
        let hidden = hides(&file)?;
        if hidden && !file.metadata()?.is_dir() {
            return Err(Errno::NOENT.into());
        }
        let place = (parent, name.to_owned());
        let key = Key {
            inode: inode_of(&file)?,
            place: (!self.writable).then(|| place.clone()),
        };
        if self.nodes.len() >= MAX_NODES && !self.ids.contains_key(&key) {
            return Err(Errno::NFILE.into());
        }
        let id = *self.ids.entry(key.clone()).or_insert(self.next);
        self.next += 1;
        let node = self.nodes.entry(id).or_insert_with(|| Node {
            key,
            place: Place::default(),
            lookups: 0,
            hidden,
            held: None,
            open: Weak::new(),
        });
        self.descriptors -= usize::from(node.held.take().is_some());
        (node.place, node.lookups) = (place, node.lookups + 1);
        Ok(id)
    }

    fn fixed_entry(&self, parent: Id, name: &CStr) -> Option<Id> {
        match name.to_str().ok().filter(|_| parent == ROOT)? {
            "stdout" => Some(STDOUT),
            "stderr" => Some(STDERR),
            number => (FIRST_FOLDER..self.fixed).nth(number.parse().ok()?),
        }
    }

    pub fn forget(&mut self, id: Id, lookups: u64) {
        if let Some(node) = self.nodes.get_mut(&id).filter(|_| id >= self.fixed) {
            node.lookups = node.lookups.saturating_sub(lookups);
            if node.lookups == 0 {
                self.descriptors -= usize::from(node.held.is_some());
                self.ids.remove(&node.key);
                self.nodes.remove(&id);
            }
        }
    }

    /// The node for an entry of `folder`, if the guest knows it.
    pub fn known(&self, folder: &File, name: &CStr) -> Option<(Id, File)> {
        let file = child(folder, name).ok()?;
        let (inode, place) = (inode_of(&file).ok()?, None);
        Some((*self.ids.get(&Key { inode, place })?, file))
    }

    /// A file has lost a name, and the guest may still have it open or know another.
    pub fn unlinked(&mut self, (id, file): (Id, File)) {
        if let Some(node) = self.nodes.get_mut(&id)
            && self.descriptors < self.max_descriptors
        {
            self.descriptors += usize::from(node.held.replace(file.into()).is_none());
        }
    }

    pub fn moved(&mut self, id: Id, parent: Id, name: &CStr) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.place = (parent, name.to_owned());
        }
    }

    /// Keeps a file that the guest has opened, and returns its handle.
    pub fn add_handle(&mut self, id: Id, file: File) -> io::Result<u64> {
        if self.descriptors >= self.max_descriptors {
            return Err(Errno::NFILE.into());
        }
        let file = Arc::new(file);
        if let Some(node) = (self.nodes.get_mut(&id)).filter(|node| node.open.strong_count() == 0) {
            node.open = Arc::downgrade(&file);
        }
        (self.next, self.descriptors) = (self.next + 1, self.descriptors + 1);
        self.handles.insert(self.next, file);
        Ok(self.next)
    }

    pub fn handle(&self, handle: u64) -> io::Result<Arc<File>> {
        Ok(self.handles.get(&handle).ok_or(Errno::BADF)?.clone())
    }

    pub fn close(&mut self, handle: u64) {
        self.descriptors -= usize::from(self.handles.remove(&handle).is_some());
    }

    /// Opens a regular file, or with `OFlags::DIRECTORY` a folder. The guest's kernel serves
    /// devices, FIFOs and sockets by itself, so only a hostile one asks for those.
    pub fn open(&self, id: Id, flags: OFlags) -> io::Result<File> {
        let file = match flags.intersects(OFlags::RWMODE | OFlags::TRUNC) {
            true => self.file_to_change(id)?,
            false => self.file(id)?,
        };
        if !flags.contains(OFlags::DIRECTORY) && !file.metadata()?.is_file() {
            return Err(Errno::PERM.into());
        }
        // Another process's lease must not hold up the guest.
        let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK;
        Ok(rustix::fs::open(path_of(&file), flags, Mode::empty())?.into())
    }
}

fn stale_if_gone(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::NotFound => Errno::STALE.into(),
        _ => error,
    }
}
