// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Builds a guest's root from the host's files.
//!
//! The host's tree is the lower layer of an overlay, whose upper layer is in the guest's memory. The
//! folders that the guest may write to are mounted over that.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::os::unix::fs::chroot;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount, mount_bind, mount_bind_recursive, mount_move};

use crate::descriptor::{locate, path_of};
use crate::protocol::job::{LAYER, OWN, OWN_IN_IMAGE, View};
use crate::protocol::link::Target;

const BASE: &str = "/run/vm-pmu";
const NEW_ROOT: &str = "/run/vm-pmu/root";

const LACKING: &str = "the guest cannot mount the host's files; its kernel needs CONFIG_VIRTIO_MMIO, \
    CONFIG_VIRTIO_FS and CONFIG_OVERLAY_FS, built in or as modules beside it; --isolated runs \
    without them";

/// What the agent still needs once the new root has covered it.
pub struct Root {
    upper: File,
    folders: File,
}

/// The path of `path` below `folder`.
fn below(folder: impl AsRef<Path>, path: &Path) -> PathBuf {
    folder.as_ref().join(path.strip_prefix("/").unwrap_or(path))
}

fn mount_new(
    source: &str,
    kind: &str,
    flags: MountFlags,
    options: Option<&CStr>,
) -> io::Result<()> {
    let path = Path::new(BASE).join(source);
    fs::create_dir(&path)?;
    Ok(mount(source, path, kind, flags, options)?)
}

impl Root {
    pub fn enter(view: &View) -> Result<Self> {
        let root = Self::mount().context(LACKING)?;
        let mut covers = Vec::new();
        for (number, path) in view.writable.iter().enumerate() {
            let source = locate(path_of(&root.folders).join(number.to_string()))?;
            covers.push((Path::new(path), source));
        }
        for path in view.private.iter().map(Path::new) {
            let source = locate(below(NEW_ROOT, path));
            covers.push((
                path,
                source.with_context(|| format!("cannot copy {}", path.display()))?,
            ));
        }
        fs::create_dir(OWN)?;
        mount_bind(OWN_IN_IMAGE, OWN)?;
        for dir in ["/proc", "/sys", "/dev"] {
            covers.push((Path::new(dir), locate(dir)?));
        }
        covers.sort_by_key(|(path, _)| *path);
        for (path, source) in covers {
            let place = below(NEW_ROOT, path);
            // The host may lack /proc or /sys, and a folder in /dev/shm has no counterpart yet.
            let _ = fs::create_dir_all(&place);
            let bind = match ["/sys", "/dev"].map(Path::new).contains(&path) {
                true => mount_bind_recursive(path_of(&source), place),
                false => mount_bind(path_of(&source), place),
            };
            bind.with_context(|| format!("cannot mount {}", path.display()))?;
        }
        env::set_current_dir(NEW_ROOT)?;
        mount_move(".", "/")?;
        chroot(".")?;
        Ok(root)
    }

    fn mount() -> io::Result<Self> {
        let [(_, tree), (_, folders)] = Target::SHARES;
        mount_new(
            tree,
            "virtiofs",
            MountFlags::RDONLY | MountFlags::NODEV,
            None,
        )?;
        mount_new(
            folders,
            "virtiofs",
            MountFlags::NODEV | MountFlags::NOATIME,
            None,
        )?;
        mount_new("changes", "tmpfs", MountFlags::empty(), Some(c"size=90%"))?;
        let [upper, work] = ["upper", "work"].map(|name| format!("{BASE}/changes/{name}"));
        fs::create_dir(&upper)?;
        fs::create_dir(&work)?;
        // Without redirects, a folder of the host's could not be renamed.
        let layers = format!(
            "lowerdir={LAYER}:{BASE}/{tree},upperdir={upper},workdir={work},redirect_dir=on"
        );
        mount_new(
            "root",
            "overlay",
            MountFlags::NODEV,
            Some(&CString::new(layers)?),
        )?;
        Ok(Self {
            upper: locate(upper)?,
            folders: locate(Path::new(BASE).join(folders))?,
        })
    }

    /// Where the overlay keeps what has been written in `folder`.
    pub fn changes_in(&self, folder: &Path) -> io::Result<PathBuf> {
        let changes = below(path_of(&self.upper), folder);
        // The overlay makes it only for the first change.
        fs::create_dir_all(&changes).map(|()| changes)
    }

    /// The file that leads to the caller's `stdout` or `stderr`.
    pub fn stream(&self, name: &str) -> io::Result<File> {
        File::options()
            .write(true)
            .open(path_of(&self.folders).join(name))
    }
}
