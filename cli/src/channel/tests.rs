// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tests of the message stream, and of the files that it carries.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use tar::EntryType;
use tempfile::tempdir;

use super::*;

impl Sink for Vec<(Kind, Vec<u8>)> {
    fn send(&mut self, kind: Kind, payload: &[u8]) -> Result<()> {
        self.push((kind, payload.to_vec()));
        Ok(())
    }
}

#[test]
fn messages_survive_any_cut_of_the_stream() {
    let sent = vec![
        (Kind::Stdout, b"\0\r\n\xff".to_vec()),
        (Kind::Stderr, Vec::new()),
        (Kind::Files, vec![7; MAX_PAYLOAD]),
        (Kind::Stats, b"{}".to_vec()),
        (Kind::Exit, vec![3]),
    ];
    let mut stream = Encoder(Vec::new());
    for (kind, payload) in &sent {
        stream.send(*kind, payload).unwrap();
    }
    for size in [1, 3, 4096, usize::MAX] {
        let mut received = Vec::new();
        let mut decoder = Decoder::new(&mut received);
        for chunk in stream.0.chunks(size) {
            assert!(!decoder.exited());
            decoder.feed(chunk).unwrap();
        }
        assert!(decoder.exited());
        assert!(received == sent, "chunks of {size}");
    }
}

#[test]
fn a_bad_header_is_refused_before_its_payload() {
    for word in [5 << 24, MAX_PAYLOAD as u32 + 1] {
        assert!(
            Decoder::new(&mut Vec::new())
                .feed(&word.to_le_bytes())
                .is_err()
        );
    }
}

#[test]
fn a_working_folder_arrives_whole() {
    let (from, to) = (tempdir().unwrap(), tempdir().unwrap());
    let (from, out, stats) = (
        from.path(),
        to.path().join("new/out"),
        to.path().join("stats"),
    );
    let big: Vec<u8> = (0..3 * MAX_PAYLOAD + 1).map(|i| (i % 251) as u8).collect();
    let name = format!("a b/{}", "é\n".repeat(60));
    fs::create_dir_all(from.join("a b/empty")).unwrap();
    fs::write(from.join(&name), &big).unwrap();
    fs::set_permissions(from.join(&name), Permissions::from_mode(0o4755)).unwrap();
    symlink(&name, from.join("link")).unwrap();

    // The second round finds the files of the first.
    for _ in 0..2 {
        let mut receiver = Receiver::standard(Some(&out), Some(&stats)).unwrap();
        files::pack(from, Stream(&mut receiver, Kind::Files)).unwrap();
        receiver.send(Kind::Exit, &[9]).unwrap();
        receiver.send(Kind::Stats, b"{}").unwrap();
        assert_eq!(receiver.finish().unwrap(), 9);

        assert!(fs::read(out.join("link")).unwrap() == big);
        assert_eq!(
            fs::metadata(out.join(&name)).unwrap().mode() & 0o7777,
            0o755
        );
        assert!(out.join("a b/empty").is_dir());
        assert_eq!(fs::read_dir(&out).unwrap().count(), 2);
        assert_eq!(fs::read(&stats).unwrap(), b"{}");
    }
}

#[test]
fn no_exit_status_is_a_failure() {
    assert!(Receiver::standard(None, None).unwrap().finish().is_err());
}

/// Unpacks empty entries, each with a type, a name and a link's target, that no check has seen.
fn unpack(entries: &[(EntryType, &str, &str)], dir: &Path) -> Result<()> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(kind, name, target) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(0);
        header.set_cksum();
        archive.append(&header, io::empty()).unwrap();
    }
    files::unpack(archive.into_inner().unwrap().as_slice(), dir)
}

#[test]
fn names_cannot_leave_the_folder() {
    let root = tempdir().unwrap();
    let (out, precious) = (root.path().join("out"), root.path().join("precious"));
    fs::create_dir(&out).unwrap();
    fs::write(&precious, "kept").unwrap();
    symlink("..", out.join("up")).unwrap();
    symlink(&precious, out.join("old")).unwrap();

    for name in [
        "../precious",
        precious.to_str().unwrap(),
        "up/precious",
        ".",
    ] {
        assert!(
            unpack(&[(EntryType::Regular, name, "")], &out).is_err(),
            "{name}"
        );
    }
    assert!(unpack(&[(EntryType::Directory, "up/new", "")], &out).is_err());
    unpack(&[(EntryType::Regular, "old", "")], &out).unwrap();
    assert_eq!(fs::read(&precious).unwrap(), b"kept");
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 2);
}

#[test]
fn links_that_could_leave_and_special_files_are_left_out() {
    let out = tempdir().unwrap();
    let link = EntryType::Symlink;
    let entries = [
        (EntryType::Directory, "d", ""),
        (link, "d/top", ".."),
        (link, "absolute", "/"),
        (link, "above", "./.."),
        (link, "indirect", "d/top/.."),
        (EntryType::Link, "hard", "../x"),
        (EntryType::Fifo, "fifo", ""),
    ];
    unpack(&entries, out.path()).unwrap();
    assert!(out.path().join("d/top").is_symlink());
    assert_eq!(fs::read_dir(out.path()).unwrap().count(), 1);
}
