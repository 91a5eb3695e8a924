// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Answers each kind of FUSE request. Linux does without those that are left out, such as extended
//! attributes, and keeps locks to itself.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{CreateIn, stat64, statvfs64};
use fuse_backend_rs::api::filesystem::{
    Context, DirEntry, Entry, FileSystem, FsOptions, OpenOptions, SetattrValid, ZeroCopyReader,
    ZeroCopyWriter,
};
use rustix::fs::{AtFlags, FallocateFlags, FileType, OFlags, RawDir, SeekFrom, readlinkat, seek};
use rustix::io::{Errno, ReadWriteFlags, pwritev2};

use super::attributes::{attributes, inode_number, lifetime};
use super::nodes::{Id, Nodes, STDOUT};
use super::writing::{self, New};
use crate::protocol::Kind;

/// Takes what the command writes to its standard output or error.
pub type Print = Box<dyn Fn(Kind, &[u8]) -> io::Result<()> + Send + Sync>;

pub struct Files {
    nodes: Mutex<Nodes>,
    print: Option<Print>,
}

type Opened = (Option<u64>, OpenOptions, Option<u32>);

fn entry(nodes: &mut Nodes, id: Id) -> io::Result<Entry> {
    Ok(Entry {
        inode: id,
        attr: attributes(nodes, id).inspect_err(|_| nodes.forget(id, 1))?,
        attr_timeout: lifetime(nodes),
        entry_timeout: lifetime(nodes),
        ..Entry::default()
    })
}

/// Those of the guest's flags for `open` that concern this side.
fn open_flags(flags: u32) -> OFlags {
    OFlags::from_bits_retain(flags) & (OFlags::RWMODE | OFlags::TRUNC | OFlags::EXCL)
}

impl Files {
    pub fn new(nodes: Nodes, print: Option<Print>) -> Self {
        let nodes = nodes.into();
        Self { nodes, print }
    }

    fn nodes(&self) -> MutexGuard<'_, Nodes> {
        self.nodes.lock().expect("one thread serves")
    }

    fn make(&self, parent: Id, name: &CStr, new: New) -> io::Result<Entry> {
        let nodes = &mut self.nodes();
        let id = writing::make(nodes, parent, name, new)?;
        entry(nodes, id)
    }

    /// Opens a file or a folder. After ENOSYS from the tree, Linux asks for no handle there.
    fn handle(&self, id: Id, flags: OFlags) -> io::Result<Option<u64>> {
        let mut nodes = self.nodes();
        if !nodes.is_writable() {
            return Err(Errno::NOSYS.into());
        } else if nodes.is_blank(id) || nodes.is_stream(id) {
            return Ok(None);
        }
        let file = nodes.open(id, flags)?;
        nodes.add_handle(id, file).map(Some)
    }

    fn to_read(&self, id: Id, handle: u64, flags: OFlags) -> io::Result<Arc<File>> {
        match self.nodes() {
            nodes if nodes.is_writable() => nodes.handle(handle),
            nodes => nodes.open(id, flags).map(Arc::new),
        }
    }
}

impl FileSystem for Files {
    type Inode = Id;
    type Handle = u64;

    /// The guest gets no write-back cache, so a write has arrived when it returns.
    fn init(&self, _: FsOptions) -> io::Result<FsOptions> {
        // The tree hears of no `open`, so it has to be asked to truncate.
        let mut truncation = FsOptions::empty();
        truncation.set(FsOptions::ATOMIC_O_TRUNC, self.nodes().is_writable());
        Ok(truncation
            | FsOptions::ASYNC_READ
            | FsOptions::AUTO_INVAL_DATA
            | FsOptions::BIG_WRITES
            | FsOptions::CACHE_SYMLINKS
            | FsOptions::MAX_PAGES
            | FsOptions::PARALLEL_DIROPS)
    }

    fn lookup(&self, _: &Context, parent: Id, name: &CStr) -> io::Result<Entry> {
        let nodes = &mut self.nodes();
        match nodes.look_up(parent, name) {
            // An entry without a node lets the guest remember that there is none.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Entry {
                entry_timeout: lifetime(nodes),
                ..Entry::default()
            }),
            id => entry(nodes, id?),
        }
    }

    fn forget(&self, _: &Context, id: Id, count: u64) {
        self.nodes().forget(id, count);
    }

    fn getattr(&self, _: &Context, id: Id, _: Option<u64>) -> io::Result<(stat64, Duration)> {
        let nodes = self.nodes();
        // Linux would otherwise take the longest write to a stream for its size.
        let lifetime = lifetime(&nodes) * u32::from(!nodes.is_stream(id));
        Ok((attributes(&nodes, id)?, lifetime))
    }

    fn setattr(
        &self,
        context: &Context,
        id: Id,
        new: stat64,
        handle: Option<u64>,
        valid: SetattrValid,
    ) -> io::Result<(stat64, Duration)> {
        if !self.nodes().is_stream(id) {
            writing::set_attributes(&self.nodes(), id, handle, &new, valid)?;
        }
        self.getattr(context, id, handle)
    }

    fn readlink(&self, _: &Context, id: Id) -> io::Result<Vec<u8>> {
        Ok(readlinkat(self.nodes().file(id)?, c"", Vec::new())?.into_bytes())
    }

    fn symlink(&self, _: &Context, target: &CStr, parent: Id, name: &CStr) -> io::Result<Entry> {
        self.make(parent, name, New::SymbolicLink(target))
    }

    fn mknod(
        &self,
        _: &Context,
        parent: Id,
        name: &CStr,
        mode: u32,
        _: u32,
        _: u32,
    ) -> io::Result<Entry> {
        self.make(parent, name, New::Node(mode))
    }

    fn mkdir(&self, _: &Context, parent: Id, name: &CStr, mode: u32, _: u32) -> io::Result<Entry> {
        self.make(parent, name, New::Folder(mode))
    }

    fn link(&self, _: &Context, id: Id, parent: Id, name: &CStr) -> io::Result<Entry> {
        self.make(parent, name, New::HardLink(id))
    }

    fn unlink(&self, _: &Context, parent: Id, name: &CStr) -> io::Result<()> {
        writing::remove(&mut self.nodes(), parent, name, AtFlags::empty())
    }

    fn rmdir(&self, _: &Context, parent: Id, name: &CStr) -> io::Result<()> {
        writing::remove(&mut self.nodes(), parent, name, AtFlags::REMOVEDIR)
    }

    fn rename(
        &self,
        _: &Context,
        from: Id,
        old: &CStr,
        to: Id,
        new: &CStr,
        flags: u32,
    ) -> io::Result<()> {
        writing::rename(&mut self.nodes(), (from, old), (to, new), flags)
    }

    fn open(&self, _: &Context, id: Id, flags: u32, _: u32) -> io::Result<Opened> {
        let options = match self.nodes().is_stream(id) {
            true => OpenOptions::DIRECT_IO | OpenOptions::STREAM,
            false => OpenOptions::KEEP_CACHE,
        };
        Ok((self.handle(id, open_flags(flags))?, options, None))
    }

    fn create(
        &self,
        _: &Context,
        parent: Id,
        name: &CStr,
        args: CreateIn,
    ) -> io::Result<(Entry, Option<u64>, OpenOptions, Option<u32>)> {
        let nodes = &mut self.nodes();
        let (id, file) = writing::create(nodes, parent, name, open_flags(args.flags), args.mode)?;
        let entry = entry(nodes, id)?;
        let handle = (nodes.add_handle(id, file)).inspect_err(|_| nodes.forget(id, 1))?;
        Ok((entry, Some(handle), OpenOptions::empty(), None))
    }

    fn read(
        &self,
        _: &Context,
        id: Id,
        handle: u64,
        out: &mut dyn ZeroCopyWriter,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: u32,
    ) -> io::Result<usize> {
        let file = self.to_read(id, handle, OFlags::RDONLY)?;
        let (mut bytes, mut len) = (vec![0; out.available_bytes().min(size as usize)], 0);
        // Linux takes a short reply for the end of the file.
        while let more @ 1.. = file.read_at(&mut bytes[len..], offset.saturating_add(len as u64))? {
            len += more;
        }
        out.write(&bytes[..len])
    }

    fn write(
        &self,
        _: &Context,
        id: Id,
        handle: u64,
        data: &mut dyn ZeroCopyReader,
        size: u32,
        offset: u64,
        _: Option<u64>,
        from_mapping: bool,
        flags: u32,
        _: u32,
    ) -> io::Result<usize> {
        let mut bytes = Vec::new();
        data.take(size.into()).read_to_end(&mut bytes)?;
        if let Some(print) = self.print.as_ref().filter(|_| self.nodes().is_stream(id)) {
            let stream = if id == STDOUT {
                Kind::Stdout
            } else {
                Kind::Stderr
            };
            return print(stream, &bytes).map(|()| bytes.len());
        }
        // The guest may not know of what others have appended.
        let how = match flags & libc::O_APPEND as u32 != 0 && !from_mapping {
            true => ReadWriteFlags::APPEND,
            false => ReadWriteFlags::empty(),
        };
        Ok(pwritev2(
            self.nodes().handle(handle)?,
            &[IoSlice::new(&bytes)],
            offset,
            how,
        )?)
    }

    fn fsync(&self, _: &Context, id: Id, only_data: bool, handle: u64) -> io::Result<()> {
        match self.nodes() {
            nodes if !nodes.is_writable() || nodes.is_stream(id) || nodes.is_blank(id) => Ok(()),
            nodes if only_data => nodes.handle(handle)?.sync_data(),
            nodes => nodes.handle(handle)?.sync_all(),
        }
    }

    fn fallocate(
        &self,
        _: &Context,
        _: Id,
        handle: u64,
        mode: u32,
        offset: u64,
        length: u64,
    ) -> io::Result<()> {
        let (file, mode) = (
            self.nodes().handle(handle)?,
            FallocateFlags::from_bits_retain(mode),
        );
        Ok(rustix::fs::fallocate(file, mode, offset, length)?)
    }

    fn release(
        &self,
        _: &Context,
        _: Id,
        _: u32,
        handle: u64,
        _: bool,
        _: bool,
        _: Option<u64>,
    ) -> io::Result<()> {
        self.nodes().close(handle);
        Ok(())
    }

    fn statfs(&self, _: &Context, id: Id) -> io::Result<statvfs64> {
        let file = self.nodes().file(id)?;
        let mut answer = MaybeUninit::uninit();
        // SAFETY: The call gets room for its answer, and has filled that in if it returns 0.
        unsafe {
            match libc::fstatvfs64(file.as_raw_fd(), answer.as_mut_ptr()) {
                0 => Ok(answer.assume_init()),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }

    fn opendir(&self, _: &Context, id: Id, _: u32) -> io::Result<(Option<u64>, OpenOptions)> {
        Ok((self.handle(id, OFlags::DIRECTORY)?, OpenOptions::empty()))
    }

    fn readdir(
        &self,
        _: &Context,
        id: Id,
        handle: u64,
        _: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry) -> io::Result<usize>,
    ) -> io::Result<()> {
        if self.nodes().is_blank(id) {
            return Ok(());
        }
        let folder = self.to_read(id, handle, OFlags::DIRECTORY)?;
        let device = folder.metadata()?.dev();
        seek(&folder, SeekFrom::Start(offset))?;
        let mut room = [MaybeUninit::uninit(); 8192];
        let mut entries = RawDir::new(&folder, &mut room);
        while let Some(entry) = entries.next().transpose()? {
            let added = add(DirEntry {
                ino: inode_number(device, entry.ino()),
                offset: entry.next_entry_cookie(),
                type_: match entry.file_type() {
                    FileType::Unknown => libc::DT_UNKNOWN.into(),
                    kind => kind.as_raw_mode() >> 12,
                },
                name: entry.file_name().to_bytes(),
            })?;
            if added == 0 {
                break;
            }
        }
        Ok(())
    }

    fn fsyncdir(&self, context: &Context, id: Id, only_data: bool, handle: u64) -> io::Result<()> {
        self.fsync(context, id, only_data, handle)
    }

    fn releasedir(&self, _: &Context, _: Id, _: u32, handle: u64) -> io::Result<()> {
        self.nodes().close(handle);
        Ok(())
    }
}
