// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tests of the message stream, and of the files that it carries.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tar::EntryType;
use tempfile::tempdir;

use super::*;
use crate::exit::{self, TimedOut};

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
    for word in [7 << 24, MAX_PAYLOAD as u32 + 1] {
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
        pack::pack(from, Stream(&mut receiver, Kind::Files)).unwrap();
        receiver.send(Kind::Exit, &[9]).unwrap();
        receiver.send(Kind::Stats, b"{}").unwrap();
        assert_eq!(receiver.finish(Ok(())).unwrap(), 9);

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
    assert!(
        Receiver::standard(None, None)
            .unwrap()
            .finish(Ok(()))
            .is_err()
    );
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
    let mut receiver = Receiver::standard(Some(dir), None)?;
    receiver.send(Kind::Files, &archive.into_inner()?)?;
    receiver.send(Kind::Exit, &[0])?;
    receiver.finish(Ok(())).map(drop)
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

/// Each file below `dir` with its text, in order.
fn listing(dir: &Path) -> Vec<String> {
    let files = walkdir::WalkDir::new(dir).sort_by_file_name().into_iter();
    let lines = files.flatten().filter_map(|file| {
        let text = fs::read_to_string(file.path()).ok()?;
        Some(format!(
            "{}={text}",
            file.path().strip_prefix(dir).ok()?.display()
        ))
    });
    lines.collect()
}

/// An archive of files that each hold `text`.
fn archive_of(names: &[&str], text: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for name in names {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(text.len() as u64);
        archive
            .append_data(&mut header, name, text.as_bytes())
            .unwrap();
    }
    archive.into_inner().unwrap()
}

#[test]
fn a_clash_loses_nothing_on_either_side() {
    let out = tempdir().unwrap();
    let out = out.path();
    fs::create_dir(out.join("a")).unwrap();
    for name in ["a/mine", "a.new-1", "b", "d"] {
        fs::write(out.join(name), "old").unwrap();
    }
    let too_long = "x".repeat(300);
    let names = [
        "a",
        "a.new-2",
        "b/1",
        "b/deep/2",
        "b.new-4/1",
        &too_long,
        "c",
        "d",
    ];
    let troubles = unpack::unpack(io::Cursor::new(archive_of(&names, "new")), true, out);
    assert_eq!(
        listing(out),
        [
            "a/mine=old",
            "a.new-1=old",
            "a.new-2=new",
            "a.new-2.new-3=new",
            "b=old",
            "b.new-4/1=new",
            "b.new-4/deep/2=new",
            "b.new-4.new-5/1=new",
            "c=new",
            "d=new",
            &format!("{}.new-6=new", &too_long[..230]),
        ]
    );
    assert_eq!(troubles.count, 5, "{troubles:?}");
    assert!(troubles.named[0].ends_with("/a.new-2\""), "{troubles:?}");

    assert!(unpack(&[(EntryType::Symlink, "b", "c")], out).is_err());
    assert_eq!(fs::read(out.join("b")).unwrap(), b"old");
}

#[test]
fn whole_files_arrive_from_a_machine_that_failed() {
    let archive = archive_of(&["a", "b"], "new");
    for (len, expected) in [
        (0, &["b=old"][..]),
        (514, &["b=old"]),
        (1100, &["a=new", "b=old"]),
        (1538, &["a=new", "b=old"]),
        (1539, &["a=new", "b=new"]),
    ] {
        let out = tempdir().unwrap();
        fs::write(out.path().join("b"), "old").unwrap();
        let mut receiver = Receiver::standard(Some(out.path()), None).unwrap();
        receiver.send(Kind::Files, &archive[..len]).unwrap();
        let finished = receiver.finish(Err(TimedOut(Duration::ZERO).into()));
        assert!(exit::is_timeout(&finished.unwrap_err()));
        assert_eq!(listing(out.path()), expected, "{len}");
    }
}

#[test]
fn a_file_that_cannot_be_packed_costs_no_other() {
    let (from, out) = (tempdir().unwrap(), tempdir().unwrap());
    let from = from.path();
    // Each round buries the tree deeper, until its paths are too long to open.
    let name = "x".repeat(250);
    fs::create_dir(from.join(&name)).unwrap();
    for _ in 0..20 {
        fs::create_dir(from.join("up")).unwrap();
        fs::rename(from.join(&name), from.join("up").join(&name)).unwrap();
        fs::rename(from.join("up"), from.join(&name)).unwrap();
    }
    for name in ["a", "z"] {
        fs::write(from.join(name), "new").unwrap();
    }
    let mut archive = io::Cursor::new(Vec::new());
    assert!(pack::pack(from, &mut archive).unwrap().is_some());
    unpack::unpack(archive, true, out.path());
    assert_eq!(listing(out.path()), ["a=new", "z=new"]);
}
