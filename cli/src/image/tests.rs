// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tests of what an image holds.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;

use tempfile::TempDir;

use super::*;
use crate::protocol::job::Role;

fn scratch() -> (TempDir, PathBuf) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().canonicalize().unwrap();
    (dir, path)
}

fn copied(path: &Path) -> Image {
    let mut image = Image::default();
    image.copy(path).unwrap();
    image
}

/// The packed image's entries, read back: each one's file type and content, by path.
fn entries(image: &Image) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
    let initramfs = image.pack(&Job::new(Role::Guest, Vec::new())).unwrap();
    let mut archive = File::open(initramfs.path()).unwrap();
    let mut entries = BTreeMap::new();
    loop {
        let reader = cpio::NewcReader::new(archive).unwrap();
        if reader.entry().is_trailer() {
            return entries;
        }
        let path = PathBuf::from(&reader.entry().name()[1..]);
        assert!(
            path.parent()
                .is_none_or(|parent| entries.contains_key(parent))
        );
        let (kind, mut content) = (reader.entry().mode() & libc::S_IFMT, Vec::new());
        archive = reader.to_writer(&mut content).unwrap();
        entries.insert(path, (kind, content));
    }
}

#[test]
fn a_folder_is_copied_with_the_links_that_lead_to_it() {
    let (_dir, root) = scratch();
    fs::create_dir_all(root.join("real dir/empty")).unwrap();
    fs::create_dir(root.join("other")).unwrap();
    fs::write(root.join("real dir/file"), "odd").unwrap();
    fs::write(root.join("secret"), "").unwrap();
    symlink("../secret", root.join("real dir/out")).unwrap();
    symlink("real dir", root.join("alias")).unwrap();

    let entries = entries(&copied(&root.join("other/../alias")));
    let entry = |name| {
        entries
            .get(&root.join(name))
            .map(|(kind, bytes)| (*kind, &bytes[..]))
    };
    assert_eq!(entry("alias"), Some((libc::S_IFLNK, &b"real dir"[..])));
    assert_eq!(entry("real dir/file"), Some((libc::S_IFREG, &b"odd"[..])));
    assert_eq!(
        entry("real dir/out"),
        Some((libc::S_IFLNK, &b"../secret"[..]))
    );
    assert_eq!(entry("real dir/empty"), Some((libc::S_IFDIR, &b""[..])));
    assert_eq!(entry("other"), entry("real dir/empty"));
    assert_eq!(entry("secret"), None);
    assert!(entries.contains_key(Path::new(job::JOB_FILE)));
}

#[test]
fn a_program_brings_the_libraries_that_it_has_mapped() {
    let image = copied(&env::current_exe().unwrap());
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let code = maps.lines().filter(|line| line.contains(" r-xp "));
    let files: Vec<_> = code
        .filter_map(|line| Some(&line[line.find('/')?..]))
        .collect();
    assert!(!files.is_empty());
    for file in files {
        assert_eq!(image.tree.get(file), Some(&Node::File(file.into())));
    }
}

#[test]
fn a_script_brings_its_interpreter_unless_the_image_has_one() {
    let (_dir, root) = scratch();
    let script = root.join("script");
    fs::write(&script, "#!/bin/sh\n").unwrap();
    let shell = fs::canonicalize("/bin/sh").unwrap();
    assert_eq!(copied(&script).tree.get(&shell), Some(&Node::File(shell)));

    let mut image = Image::default();
    image.tree.insert("/bin/sh", Node::Link(BUSYBOX.into()));
    image.copy(&script).unwrap();
    assert_eq!(image.tree.get("/bin/sh"), Some(&Node::Link(BUSYBOX.into())));
}

#[test]
fn what_cannot_be_copied_is_named() {
    let (_dir, root) = scratch();
    fs::write(root.join("script"), "#!/no/such/shell\n").unwrap();
    symlink("loop", root.join("loop")).unwrap();
    File::create(root.join("huge"))
        .unwrap()
        .set_len(MAX_SIZE + 1)
        .unwrap();
    for (name, cause) in [
        ("absent", "os error 2"),
        ("loop", "os error 40"),
        ("script", "needs /no/such/shell"),
        ("huge", "larger than 2G"),
        ("/dev/null", "neither a file nor a folder"),
        ("/proc/version", "has its own /proc"),
    ] {
        let error = format!("{:#}", Image::default().copy(&root.join(name)).unwrap_err());
        assert!(error.contains(name) && error.contains(cause), "{error}");
    }
}

#[test]
fn nodes_land_where_the_trees_links_lead() {
    let mut tree = Tree::default();
    tree.insert("/bin", Node::Link("usr/bin".into()));
    tree.insert("/bin/x", Node::Text("x".into()));
    assert_eq!(tree.get("/usr/bin/x"), Some(&Node::Text("x".into())));
    assert_eq!(tree.get("/bin"), Some(&Node::Link("usr/bin".into())));

    tree.insert("/loop", Node::Link("loop".into()));
    assert_eq!(tree.get("/loop/x"), None);
}
