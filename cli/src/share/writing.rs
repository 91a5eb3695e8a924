// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The changes that a guest may make to the folders.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use fuse_backend_rs::abi::fuse_abi::{SetattrValid, stat64};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT,
    chmod, linkat, mkdirat, mknodat, openat, renameat_with, symlinkat, unlinkat, utimensat,
};
use rustix::io::Errno;

use super::nodes::{Id, Nodes, checked};
use crate::descriptor::path_of;

/// What a new entry is.
pub enum New<'a> {
    Folder(u32),
    /// A regular file, a FIFO or a socket, as the mode says.
    Node(u32),
    SymbolicLink(&'a CStr),
    HardLink(Id),
}

/// A guest must not leave a program that runs with the caller's rights for anyone.
fn without_set_id(mode: u32) -> Mode {
    Mode::from_raw_mode(mode) - Mode::SUID - Mode::SGID
}

/// The guest has applied its own umask, so ours must take nothing away.
fn undo_umask(file: &File, mode: u32) -> io::Result<()> {
    let (has, wants) = (file.metadata()?.mode(), mode & 0o777);
    if wants & !has != 0 {
        // Some file systems have no modes.
        let _ = chmod(path_of(file), Mode::from_raw_mode(has | wants));
    }
    Ok(())
}

/// Makes an entry, and gives it to the guest.
pub fn make(nodes: &mut Nodes, parent: Id, name: &CStr, new: New) -> io::Result<Id> {
    let (folder, name) = (nodes.file_to_change(parent)?, checked(name)?);
    match new {
        New::Folder(mode) => mkdirat(folder, name, Mode::from_raw_mode(mode))?,
        New::Node(mode) => match FileType::from_raw_mode(mode) {
            kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) => {
                mknodat(folder, name, kind, without_set_id(mode), 0)?;
            }
            _ => return Err(Errno::PERM.into()),
        },
        New::SymbolicLink(target) => symlinkat(target, folder, name)?,
        New::HardLink(id) => {
            let file = nodes.file(id)?;
            linkat(CWD, path_of(&file), folder, name, AtFlags::SYMLINK_FOLLOW)?;
        }
    }
    let id = nodes.look_up(parent, name)?;
    if let New::Folder(mode) | New::Node(mode) = new {
        undo_umask(&*nodes.file(id)?, mode)?;
    }
    Ok(id)
}

/// Opens a regular file, which it makes if need be.
pub fn create(
    nodes: &mut Nodes,
    parent: Id,
    name: &CStr,
    flags: OFlags,
    mode: u32,
) -> io::Result<(Id, File)> {
    let (folder, name) = (nodes.file_to_change(parent)?, checked(name)?);
    // With EXCL, a symbolic link is not followed.
    let fresh = flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let made = match openat(folder, name, fresh, without_set_id(mode)) {
        Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => None,
        result => Some(File::from(result?)),
    };
    let id = nodes.look_up(parent, name)?;
    let file = match made {
        Some(file) => undo_umask(&file, mode).map(|()| file),
        None => nodes.open(id, flags),
    };
    Ok((id, file.inspect_err(|_| nodes.forget(id, 1))?))
}

pub fn remove(nodes: &mut Nodes, parent: Id, name: &CStr, flags: AtFlags) -> io::Result<()> {
    let (folder, name) = (nodes.file_to_change(parent)?, checked(name)?);
    let known = nodes.known(&folder, name);
    unlinkat(folder, name, flags)?;
    known.into_iter().for_each(|known| nodes.unlinked(known));
    Ok(())
}

pub fn rename(nodes: &mut Nodes, from: (Id, &CStr), to: (Id, &CStr), flags: u32) -> io::Result<()> {
    let flags = RenameFlags::from_bits_retain(flags);
    // A whiteout is a device.
    if flags.contains(RenameFlags::WHITEOUT) {
        return Err(Errno::PERM.into());
    }
    let (old, new) = (nodes.file_to_change(from.0)?, nodes.file_to_change(to.0)?);
    let moved = nodes.known(&old, checked(from.1)?);
    let replaced = nodes.known(&new, checked(to.1)?);
    renameat_with(old, from.1, new, to.1, flags)?;
    match replaced {
        Some((id, _)) if flags.contains(RenameFlags::EXCHANGE) => nodes.moved(id, from.0, from.1),
        Some(known) => nodes.unlinked(known),
        None => {}
    }
    if let Some((id, _)) = moved {
        nodes.moved(id, to.0, to.1);
    }
    Ok(())
}

/// Every file stays the caller's, so a new owner is ignored: `tar` and `cp -a` ask for one whenever
/// they run as root.
pub fn set_attributes(
    nodes: &Nodes,
    id: Id,
    handle: Option<u64>,
    new: &stat64,
    valid: SetattrValid,
) -> io::Result<()> {
    let file = nodes.file_to_change(id)?;
    if valid.contains(SetattrValid::MODE) {
        let mode = match file.metadata()?.file_type() {
            kind if kind.is_symlink() => return Err(Errno::OPNOTSUPP.into()),
            kind if kind.is_dir() => Mode::from_raw_mode(new.st_mode),
            _ => without_set_id(new.st_mode),
        };
        chmod(path_of(&file), mode)?;
    }
    if valid.contains(SetattrValid::SIZE) {
        match handle {
            Some(handle) => nodes.handle(handle)?.set_len(new.st_size as u64)?,
            None => nodes
                .open(id, OFlags::WRONLY)?
                .set_len(new.st_size as u64)?,
        }
    }
    if valid.intersects(SetattrValid::ATIME | SetattrValid::MTIME) {
        let time = |set, now, tv_sec, nanoseconds| Timespec {
            tv_sec,
            tv_nsec: match (valid.contains(set), valid.contains(now)) {
                (false, _) => UTIME_OMIT,
                (true, true) => UTIME_NOW,
                (true, false) => nanoseconds,
            },
        };
        use SetattrValid as V;
        let times = Timestamps {
            last_access: time(V::ATIME, V::ATIME_NOW, new.st_atime, new.st_atime_nsec),
            last_modification: time(V::MTIME, V::MTIME_NOW, new.st_mtime, new.st_mtime_nsec),
        };
        utimensat(CWD, path_of(&file), &times, AtFlags::empty())?;
    }
    Ok(())
}
