// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Goes from paths to descriptors that only name a file, and back.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{io, process};

/// A descriptor that only names the file. Opening it acts on no device, and waits for no FIFO.
pub fn locate(path: impl AsRef<Path>) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_PATH)
        .open(path)
}

/// A path that leads this process to `file` itself, even if that is a symbolic link or has no name.
pub fn path_of(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// The same for this process's children too.
pub fn path_for_children(file: impl AsFd) -> PathBuf {
    format!("/proc/{}/fd/{}", process::id(), file.as_fd().as_raw_fd()).into()
}
