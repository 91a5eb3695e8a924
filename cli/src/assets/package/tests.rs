// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs the real apt, and our own client, against a mirror in a local folder.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::thread;

use tempfile::TempDir;

use super::*;
use crate::assets::program::output_of;

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn deb(&self, suite: &str, name: &str) -> PathBuf {
        self.0.path().join(format!("{name}_{suite}.deb"))
    }

    /// Lists a package in a suite. It holds one file, which has its name and holds the suite's.
    fn add(&self, suite: &str, name: &str, version: u32, depends: &str) -> &Self {
        let tree = tempfile::tempdir().unwrap();
        let control = format!(
            "Package: {name}\nVersion: {version}\nArchitecture: all\nDepends: {depends}\n\
             Maintainer: none\nDescription: none\n"
        );
        fs::create_dir(tree.path().join("DEBIAN")).unwrap();
        fs::write(tree.path().join("DEBIAN/control"), &control).unwrap();
        fs::write(tree.path().join(name), suite).unwrap();
        let deb = self.deb(suite, name);
        let mut build = Command::new("dpkg-deb");
        build.args(["--nocheck", "-Znone", "-b"]).arg(tree.path());
        output_of(build.arg(&deb)).unwrap();

        let describe = |file: &PathBuf| {
            let sum = output_of(Command::new("sha256sum").arg(file)).unwrap();
            (sum[..64].to_owned(), file.metadata().unwrap().len())
        };
        let dist = self.0.path().join("dists").join(suite);
        let list = dist.join("main/binary-amd64/Packages");
        fs::create_dir_all(list.parent().unwrap()).unwrap();
        let (sum, size) = describe(&deb);
        let file = fs::File::options().create(true).append(true).open(&list);
        let place = format!("Filename: {name}_{suite}.deb\nSize: {size}\nSHA256: {sum}");
        writeln!(file.unwrap(), "{control}{place}\n").unwrap();
        output_of(Command::new("xz").arg("-kf").arg(&list)).unwrap();
        let (sum, size) = describe(&list.with_extension("xz"));
        let (plain_sum, plain_size) = describe(&list);
        let release = format!(
            "Suite: {suite}\nCodename: {suite}\nDate: Sat, 01 Jan 2000 00:00:00 UTC\n\
             SHA256:\n {plain_sum} {plain_size} main/binary-amd64/Packages\n \
             {sum} {size} main/binary-amd64/Packages.xz\n"
        );
        fs::write(dist.join("Release"), release).unwrap();
        self
    }

    /// The packages that a first run on Debian 12 gets, each as `NAME/SUITE`.
    fn first_run(&self, package: Package) -> Result<Vec<String>> {
        let uri = format!("copy:{}", self.0.path().display());
        let archive = Archive {
            vendor: Vendor::Debian,
            release: "bookworm".into(),
            mirror: uri.clone(),
            security_mirror: Some(uri),
            trust: "trusted=yes arch=amd64",
        };
        Self::fetched(package, &Origin::Apt(archive))
    }

    /// Signs a suite with a new key, and returns that key.
    fn sign(&self, suite: &str) -> Vec<u8> {
        let script =
            "export GNUPGHOME=$(mktemp -d); trap 'gpgconf --kill all; rm -r $GNUPGHOME' EXIT
            gpg --batch --passphrase '' --quick-generate-key test ed25519
            gpg --yes --clearsign -o InRelease Release; gpg --export";
        let mut shell = Command::new("sh");
        shell.current_dir(self.0.path().join("dists").join(suite));
        let output = shell.args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    }

    /// Serves the folder on the loopback interface, and returns its address.
    fn serve(&self) -> String {
        let (listener, root) = (
            TcpListener::bind("127.0.0.1:0").unwrap(),
            self.0.path().to_owned(),
        );
        let url = format!("http://{}", listener.local_addr().unwrap());
        thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                let file = fs::read(root.join(&head[0].split(' ').nth(1).unwrap()[1..]));
                let status = if file.is_ok() {
                    "200 OK"
                } else {
                    "404 Not Found"
                };
                write!(client, "HTTP/1.0 {status}\r\n\r\n").unwrap();
                client.write_all(&file.unwrap_or_default()).unwrap();
            }
        });
        url
    }

    fn fetched(package: Package, origin: &Origin) -> Result<Vec<String>> {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path());
        package.fetch_default(origin, &cache)?;
        let mut files = Vec::new();
        for file in fs::read_dir(package.entry(&cache, None))? {
            let file = file?;
            let suite = fs::read_to_string(file.path())?;
            files.push(format!("{}/{suite}", file.file_name().display()));
        }
        files.sort();
        Ok(files)
    }
}

#[test]
fn a_dropped_kernel_gives_way_to_the_next() {
    let mirror = Folder::new();
    let split = "kmod, linux-binary-7-amd64, linux-modules-7-amd64";
    mirror
        .add("bookworm", KERNEL, 1, "linux-image-1-amd64")
        .add("bookworm", "linux-image-1-amd64", 1, "kmod")
        .add("bookworm-backports", KERNEL, 2, "linux-image-2-amd64")
        .add("bookworm-backports", "linux-image-2-amd64", 2, "kmod")
        .add("bookworm-security", BOOKWORM_NEWER_KERNEL, 3, "kmod")
        .add("trixie", KERNEL, 7, "linux-image-7-amd64")
        .add("trixie", "linux-image-7-amd64", 7, split)
        .add("trixie", "linux-binary-7-amd64", 7, "")
        .add("trixie", "linux-modules-7-amd64", 7, "kmod");
    let kernel = || mirror.first_run(Package::Kernel).unwrap();
    assert_eq!(kernel()[0], "linux-image-2-amd64/bookworm-backports");

    // The list is stale: it still names the package.
    fs::remove_file(mirror.deb("bookworm-backports", "linux-image-2-amd64")).unwrap();
    assert_eq!(kernel(), ["linux-image-6.12-cloud-amd64/bookworm-security"]);

    for suite in ["bookworm-backports", "bookworm-security"] {
        fs::remove_dir_all(mirror.0.path().join("dists").join(suite)).unwrap();
    }
    assert_eq!(
        kernel(),
        [
            "linux-binary-7-amd64/trixie",
            "linux-image-7-amd64/trixie",
            "linux-image-cloud-amd64/trixie",
            "linux-modules-7-amd64/trixie",
        ]
    );
}

#[test]
fn a_dropped_backport_gives_way_to_a_newer_release_with_all_that_it_needs() {
    let mirror = Folder::new();
    mirror
        .add("bookworm", "tool", 1, "")
        .add("bookworm", KERNEL, 1, "")
        .add("bookworm-backports", "other", 1, "")
        .add("trixie", "tool", 2, "libc6")
        .add("trixie-security", "tool", 3, "libc6")
        .add("trixie", "libc6", 1, "");
    let recent = mirror.first_run(Package::Recent("tool")).unwrap();
    assert_eq!(recent, ["libc6/trixie", "tool/trixie-security"]);

    let error = format!("{:#}", mirror.first_run(Package::Kernel).unwrap_err());
    assert!(error.contains("from bookworm-backports: apt-"), "{error}");
}

#[test]
fn without_apt_only_what_the_key_vouches_for_is_unpacked() {
    let folder = Folder::new();
    folder
        .add("trixie", "tool", 1, "virtual | libc6:any (>= 1), virtual")
        .add("trixie", "libc6", 1, "tool")
        .add("trixie", "other", 1, "");
    let (strangers, key, url) = (folder.sign("trixie"), folder.sign("trixie"), folder.serve());
    let fetch = |key| {
        Folder::fetched(
            Package::Recent("tool"),
            &Origin::Mirror(Mirror::signed_by(&url, key)),
        )
    };
    let refusal = |key| format!("{:#}", fetch(key).unwrap_err());
    assert_eq!(fetch(&key).unwrap(), ["libc6/trixie", "tool/trixie"]);
    assert!(refusal(&strangers).contains("has not signed"));

    fs::copy(folder.deb("trixie", "other"), folder.deb("trixie", "libc6")).unwrap();
    assert!(refusal(&key).contains("libc6_trixie.deb"));

    let signed = folder.0.path().join("dists/trixie/InRelease");
    fs::write(
        &signed,
        fs::read_to_string(&signed).unwrap().replace("2000", "2001"),
    )
    .unwrap();
    assert!(refusal(&key).contains("has not signed"));
}
