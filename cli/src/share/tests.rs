// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Sends the server requests as a guest's kernel would, and as only a hostile one does.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::{MetadataExt, symlink};
use std::sync::mpsc;

use fuse_backend_rs::abi::fuse_abi::Opcode::{self, *};
use libc::{EINVAL, ENOENT, EPERM, EROFS, O_RDWR, O_TRUNC, O_WRONLY};
use tempfile::TempDir;
use walkdir::WalkDir;

use super::nodes::{Id, ROOT, STDOUT};
use super::*;
use crate::protocol::Kind;

type Reply = std::result::Result<Vec<u8>, i32>;

fn word(reply: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(reply[8 * index..][..8].try_into().unwrap())
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// A request is FUSE's header, its own fields, and then names or data.
fn request(opcode: u32, node: Id, fields: &[u64], tail: &[u8]) -> Vec<u8> {
    let len = 40 + 8 * fields.len() + tail.len();
    let words = [pair(len as u32, opcode), 1, node, 0, 0];
    let words = words
        .iter()
        .chain(fields)
        .flat_map(|word| word.to_le_bytes());
    words.chain(tail.iter().copied()).collect()
}

impl Share {
    fn ask(&mut self, opcode: Opcode, node: Id, fields: &[u64], tail: &[u8]) -> Reply {
        let reply = self
            .serve(&mut request(opcode as u32, node, fields, tail))
            .unwrap();
        match (word(reply, 0) >> 32) as i32 {
            0 => Ok(reply[16..].to_vec()),
            error => Err(-error),
        }
    }

    /// The node of an entry, which is 0 if there is none.
    fn find(&mut self, parent: Id, name: &str) -> Id {
        word(
            &self
                .ask(Lookup, parent, &[], format!("{name}\0").as_bytes())
                .unwrap(),
            0,
        )
    }

    /// Returns the node and the handle.
    fn create(&mut self, parent: Id, name: &[u8], mode: u32) -> (Id, u64) {
        let fields = [pair(O_RDWR as u32, mode), 0];
        let reply = self
            .ask(Create, parent, &fields, &[name, b"\0"].concat())
            .unwrap();
        (word(&reply, 0), word(&reply, 16))
    }

    fn write(&mut self, node: Id, handle: u64, offset: u64, data: &[u8]) -> Reply {
        self.ask(
            Write,
            node,
            &[handle, offset, data.len() as u64, 0, 0],
            data,
        )
    }

    fn read(&mut self, node: Id, handle: u64, offset: u64) -> Reply {
        self.ask(Read, node, &[handle, offset, 4096, 0, 0], b"")
    }
}

/// A writable folder `in` with links to `out`, which lies beside it.
fn host() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for folder in ["in/a", "out/a"] {
        fs::create_dir_all(dir.path().join(folder)).unwrap();
    }
    fs::write(dir.path().join("out/file"), "private").unwrap();
    symlink("../out", dir.path().join("in/out")).unwrap();
    symlink(dir.path().join("out/file"), dir.path().join("in/file")).unwrap();
    dir
}

fn folders(host: &TempDir) -> (Share, Id) {
    let mut share = Share::folders(&[host.path().join("in")], Box::new(|_, _| Ok(()))).unwrap();
    let id = share.find(ROOT, "0");
    (share, id)
}

/// Any change to a file moves its `ctime`.
fn state(folder: &Path) -> BTreeMap<PathBuf, [i64; 3]> {
    let marks = |file: Metadata| [file.ctime(), file.ctime_nsec(), file.mode().into()];
    let entries = WalkDir::new(folder).into_iter().map(|entry| entry.unwrap());
    entries
        .map(|entry| {
            (
                entry.path().to_owned(),
                marks(entry.path().symlink_metadata().unwrap()),
            )
        })
        .collect()
}

#[test]
fn a_write_is_on_the_host_when_it_returns_at_any_offset_and_name() {
    use std::os::unix::ffi::OsStrExt;
    let (host, name) = (host(), b"a b\n\xff");
    let (mut share, folder) = folders(&host);
    let (node, handle) = share.create(folder, name, 0o6777);
    share.write(node, handle, 5 << 30, b"end").unwrap();
    let file = host
        .path()
        .join("in")
        .join(std::ffi::OsStr::from_bytes(name));
    let file = file.metadata().unwrap();
    assert_eq!((file.len(), file.mode() & 0o7777), ((5 << 30) + 3, 0o777));
    assert_eq!(share.read(node, handle, 5 << 30).unwrap(), b"end");
}

#[test]
fn a_node_follows_its_file_through_renames_and_the_loss_of_a_name() {
    let host = host();
    let (mut share, folder) = folders(&host);
    let a = share.find(folder, "a");
    let (node, handle) = share.create(a, b"one", 0o644);
    share.write(node, handle, 0, b"abc").unwrap();
    share.ask(Release, node, &[handle, 0, 0], b"").unwrap();
    let size = |share: &mut Share| {
        share
            .ask(Getattr, node, &[0, 0], b"")
            .map(|reply| word(&reply, 3))
    };

    share.ask(Rename, folder, &[folder], b"a\0b\0").unwrap();
    assert_eq!(size(&mut share), Ok(3));
    assert_eq!(
        word(&share.ask(Link, folder, &[node], b"two\0").unwrap(), 0),
        node
    );
    share.ask(Unlink, folder, &[], b"two\0").unwrap();
    assert_eq!(size(&mut share), Ok(3));

    assert_eq!(share.find(a, "one"), node);
    fs::rename(host.path().join("in/b"), host.path().join("in/c")).unwrap();
    assert_eq!(size(&mut share), Err(libc::ESTALE));
    assert_eq!(share.find(folder, "c"), a);
    assert_eq!(size(&mut share), Ok(3));
}

#[test]
fn the_tree_can_be_read_and_not_changed() {
    let host = host();
    let mut share = Share::tree(host.path()).unwrap();
    let out = share.find(ROOT, "out");
    let file = share.find(out, "file");
    assert_eq!(share.read(file, 0, 2).unwrap(), b"ivate");
    assert_eq!(share.ask(Unlink, out, &[], b"file\0"), Err(EROFS));
    assert_eq!(share.ask(Mkdir, out, &[0o755], b"new\0"), Err(EROFS));
    assert_eq!(share.ask(Lookup, ROOT, &[], b"..\0"), Err(EINVAL));
}

#[test]
fn the_hosts_own_proc_sys_and_dev_are_empty() {
    let mut share = Share::tree(Path::new("/")).unwrap();
    for (folder, entry) in [("proc", "self"), ("sys", "kernel"), ("dev", "null")] {
        assert!(Path::new("/").join(folder).join(entry).exists());
        let id = share.find(ROOT, folder);
        assert_eq!(share.find(id, entry), 0);
        assert_eq!(
            share.ask(Readdir, id, &[0, 0, 4096, 0, 0], b""),
            Ok(Vec::new())
        );
    }
}

#[test]
fn links_fifos_and_devices_are_never_opened_or_made() {
    let host = host();
    let (mut share, folder) = folders(&host);
    let made = |kind| [pair(kind | 0o666, 0x103), 0];
    assert_eq!(
        share.ask(Mknod, folder, &made(libc::S_IFCHR), b"null\0"),
        Err(EPERM)
    );
    share
        .ask(Mknod, folder, &made(libc::S_IFIFO), b"fifo\0")
        .unwrap();
    for name in ["fifo", "file"] {
        let id = share.find(folder, name);
        assert_eq!(
            share.ask(Open, id, &[(O_WRONLY | O_TRUNC) as u64], b""),
            Err(EPERM)
        );
    }
    let link = share.find(folder, "out");
    assert_eq!(share.ask(Lookup, link, &[], b"file\0"), Err(libc::ENOTDIR));
    assert_eq!(share.ask(Unlink, folder, &[], b"absent\0"), Err(ENOENT));
}

#[test]
fn the_streams_lead_to_the_caller() {
    let (sender, printed) = mpsc::channel();
    let print = move |kind, bytes: &[u8]| {
        sender
            .send((kind, bytes.to_vec()))
            .map_err(io::Error::other)
    };
    let mut share = Share::folders(&[], Box::new(print)).unwrap();
    assert_eq!(
        (share.find(ROOT, "stdout"), share.find(ROOT, "0")),
        (STDOUT, 0)
    );
    share.write(STDOUT, 0, 0, b"text").unwrap();
    assert_eq!(printed.try_recv(), Ok((Kind::Stdout, b"text".to_vec())));
}

#[test]
fn random_requests_change_nothing_outside_the_folders() {
    const NAMES: [&str; 12] = [
        "a",
        "b",
        "c",
        "d",
        "e",
        "out",
        "file",
        "..",
        ".",
        "",
        "../out/file",
        "out/file",
    ];
    // Each request that can change something, and the words of its own fields.
    const SHAPES: [(Opcode, usize); 16] = [
        (Lookup, 0),
        (Lookup, 0),
        (Forget, 1),
        (Setattr, 11),
        (Symlink, 0),
        (Mknod, 2),
        (Mkdir, 1),
        (Unlink, 0),
        (Rmdir, 0),
        (Rename, 1),
        (Rename2, 2),
        (Link, 1),
        (Open, 1),
        (Write, 5),
        (Create, 2),
        (Fallocate, 4),
    ];
    let mut granted = BTreeMap::new();
    for seed in 0..100 {
        let (host, mut rng) = (host(), fastrand::Rng::with_seed(seed));
        let before = state(&host.path().join("out"));
        let (writable, folder) = folders(&host);
        let mut shares = [writable, Share::tree(&host.path().join("out")).unwrap()];
        let mut known = vec![ROOT, folder, folder];
        for _ in 0..1000 {
            let (opcode, words) = match SHAPES[rng.usize(..SHAPES.len())] {
                _ if rng.u8(..10) == 0 => (rng.u32(..54), rng.usize(..12)),
                (opcode, words) => (opcode as u32, words),
            };
            let mut number = || match rng.u8(..6) {
                0 => rng.u64(..0x400),
                1 => pair(rng.u32(..4), 0o700),
                2 => u64::from(rng.u32(..16) << 12 | 0o600),
                _ => known[rng.usize(..known.len())],
            };
            // A large allocation would fill the disk.
            let most = if opcode == Fallocate as u32 {
                0xffff
            } else {
                u64::MAX
            };
            let (node, fields) = (
                number(),
                Vec::from_iter((0..words).map(|_| number() & most)),
            );
            let names = [(); 2].map(|()| NAMES[rng.usize(..NAMES.len())]).join("\0") + "\0";
            let mut request = request(opcode, node, &fields, names.as_bytes());
            // A bad request ends the run, which a guest can do anyway.
            if let Ok(reply) = shares[rng.usize(..5) / 4].serve(&mut request)
                && reply.len() >= 16
                && word(reply, 0) >> 32 == 0
            {
                *granted.entry(opcode).or_insert(0) += 1;
                // A reply of this length starts with a node, and a longer one ends with a handle.
                let given = [(2, 144), (18, 160)]
                    .into_iter()
                    .filter(|(_, len)| reply.len() >= *len);
                known.extend(
                    given
                        .map(|(index, _)| word(reply, index))
                        .filter(|&id| id != 0),
                );
                known.push(folder);
            }
        }
        assert_eq!(state(&host.path().join("out")), before, "seed {seed}");
        assert_eq!(fs::read_dir(host.path()).unwrap().count(), 2, "seed {seed}");
        // An ordinary user could not delete a folder that it may not enter.
        let _ = std::process::Command::new("chmod")
            .args(["-R", "u+rwx"])
            .arg(host.path())
            .output();
    }
    for (opcode, _) in SHAPES
        .iter()
        .filter(|(opcode, _)| !matches!(opcode, Forget))
    {
        assert!(
            granted.contains_key(&(*opcode as u32)),
            "{opcode:?}: {granted:?}"
        );
    }
}
