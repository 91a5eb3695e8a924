// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a guest never sees: the kernel's own file systems, wherever they are mounted, and `/dev`.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::fstatfs;

use crate::descriptor::locate;

/// From <linux/magic.h>, and from those file systems that keep their own.
const KERNELS_OWN: [u32; 20] = [
    0x0000_9fa0, // proc
    0x6265_6572, // sysfs
    0x0000_1cd1, // devpts
    0x0027_e0eb, // cgroup
    0x6367_7270, // cgroup2
    0x6462_6720, // debugfs
    0x7472_6163, // tracefs
    0x7363_6673, // securityfs
    0xf97c_ff8c, // selinuxfs
    0xcafe_4a11, // bpf
    0x6e73_6673, // nsfs
    0x5049_4446, // pidfs
    0xde5e_81e4, // efivarfs
    0x6265_6570, // configfs
    0x6165_676c, // pstore
    0x1980_0202, // mqueue
    0x4249_4e4d, // binfmt_misc
    0x6573_5543, // fusectl
    0x6759_6969, // rpc_pipefs
    0x6e66_7364, // nfsd
];

/// Whether `file` is of the kernel's own, or is `/dev`.
pub(super) fn hides(file: &File) -> io::Result<bool> {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    Ok(KERNELS_OWN.contains(&(fstatfs(file)?.f_type as u32))
        || fs::metadata("/dev").map(identity).ok() == Some(identity(file.metadata()?)))
}

/// The same for a path.
pub fn is_hidden(path: &Path) -> io::Result<bool> {
    hides(&locate(path)?)
}
