// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the guest is told about a file.

use std::io;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{Attr, stat64};
use rustix::fs::fstat;
use rustix::process::{getegid, geteuid};

use super::nodes::{Id, Nodes};

/// The guest's one device for what are several here. Linux numbers devices with 32 bits, and few
/// file systems use an inode number's top ones.
pub fn inode_number(device: u64, inode: u64) -> u64 {
    inode ^ (device ^ device >> 20) << 44
}

/// For how long the guest may rely on an answer. Only the folders are expected to change under it.
pub fn lifetime(nodes: &Nodes) -> Duration {
    Duration::from_secs(if nodes.is_writable() { 1 } else { 1 << 30 })
}

pub fn attributes(nodes: &Nodes, id: Id) -> io::Result<stat64> {
    let own = |mode| Attr {
        ino: id,
        mode,
        nlink: 1,
        ..Attr::default()
    };
    if nodes.is_blank(id) {
        return Ok(own(libc::S_IFDIR | 0o755).into());
    } else if nodes.is_stream(id) {
        return Ok(own(libc::S_IFREG | 0o666).into());
    }
    let stat = fstat(nodes.file(id)?)?;
    // The command runs as the guest's root, which stands for the caller.
    let mapped = |owner, caller| if owner == caller { 0 } else { owner };
    let attributes = Attr {
        ino: inode_number(stat.st_dev, stat.st_ino),
        size: stat.st_size as u64,
        blocks: stat.st_blocks as u64,
        atime: stat.st_atime as u64,
        mtime: stat.st_mtime as u64,
        ctime: stat.st_ctime as u64,
        atimensec: stat.st_atime_nsec as u32,
        mtimensec: stat.st_mtime_nsec as u32,
        ctimensec: stat.st_ctime_nsec as u32,
        mode: stat.st_mode,
        nlink: stat.st_nlink as u32,
        uid: mapped(stat.st_uid, geteuid().as_raw()),
        gid: mapped(stat.st_gid, getegid().as_raw()),
        rdev: stat.st_rdev as u32,
        blksize: stat.st_blksize as u32,
        flags: 0,
    };
    Ok(attributes.into())
}
