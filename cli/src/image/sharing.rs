// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What an image holds for a guest that sees the host's files: only the way to its perf.

use std::ffi::OsString;
use std::path::Path;
use std::{env, fs};

use anyhow::{Result, ensure};

use super::needs::STANDARD_LOADER;
use super::tree::{self, Node, Tree};
use crate::assets::{LIBRARY_FOLDERS, Program};
use crate::protocol::job::{self, LAYER, OWN, OWN_IN_IMAGE, View};

/// Where an image has perf, or a script that starts it.
pub const PERF: &str = "/usr/bin/perf";
/// Without this file, Debian's `perf report` ends by asking for perf to be installed.
pub const PERF_TIPS: &str = "usr/share/doc/linux-perf/tips.txt";

/// Lays a link over the host's tree. The layer's folders would cover the host's links to folders.
fn overlay(tree: &mut Tree, path: &Path, target: &Path) {
    let folder = tree::walk(path.parent().unwrap_or(path), |step| {
        fs::read_link(step).ok()
    });
    let folder = Path::new(LAYER).join(folder.strip_prefix("/").unwrap_or(&folder));
    tree.insert(
        folder.join(path.file_name().unwrap_or_default()),
        Node::Link(target.into()),
    );
}

/// Makes `perf` the guest's. Returns a new `PATH`, if the caller's would not lead to it.
pub fn add_perf(tree: &mut Tree, perf: &Program, view: &View) -> Result<Option<OsString>> {
    let real = fs::canonicalize(&perf.path)?;
    ensure!(
        !real.starts_with("/dev"),
        "the guest has its own /dev, and cannot see {}",
        real.display()
    );
    let own = Path::new(OWN_IN_IMAGE);
    tree.insert(LAYER, Node::Folder);
    let node = match &perf.root {
        None => Node::Link(real.clone()),
        Some(root) => {
            tree.insert(own.join("root"), Node::Link(root.clone()));
            // A process is named after the file that started it.
            let loader = perf.own_loader().unwrap_or(STANDARD_LOADER.into());
            tree.insert(own.join("perf"), Node::Link(loader));
            if root.join(PERF_TIPS).is_file() {
                overlay(tree, &Path::new("/").join(PERF_TIPS), &root.join(PERF_TIPS));
            }
            let libraries = LIBRARY_FOLDERS
                .map(|dir| format!("{OWN}/root/{dir}"))
                .join(":");
            let options = format!("--argv0 perf --library-path {libraries}");
            Node::Script(format!(
                "#!/bin/sh\nexec {OWN}/perf {options} {OWN}/root{PERF} \"$@\"\n"
            ))
        }
    };
    tree.insert(own.join("bin/perf"), node);

    let is_ours =
        |path: &Path| perf.root.is_none() && fs::canonicalize(path).is_ok_and(|path| path == real);
    if !is_ours(Path::new(PERF)) {
        overlay(tree, Path::new(PERF), &Path::new(OWN).join("bin/perf"));
    }
    let path = env::var_os("PATH").unwrap_or(job::PATH.into());
    let is_covered = view
        .writable
        .iter()
        .any(|folder| Path::new(PERF).starts_with(folder));
    let is_layered = |dir: &Path| {
        !is_covered && fs::canonicalize(dir).is_ok_and(|dir| dir.join("perf") == Path::new(PERF))
    };
    let first = env::split_paths(&path).find(|dir| is_layered(dir) || dir.join("perf").is_file());
    if first.is_some_and(|dir| is_layered(&dir) || is_ours(&dir.join("perf"))) {
        return Ok(None);
    }
    let mut longer = OsString::from(format!("{OWN}/bin:"));
    longer.push(path);
    Ok(Some(longer))
}
