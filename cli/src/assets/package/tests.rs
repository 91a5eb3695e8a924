// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs the real apt against a mirror in a local folder.

use std::io::Write;
use std::process::Command;

use tempfile::TempDir;

use super::*;
use crate::assets::program::output_of;

struct Mirror(TempDir);

impl Mirror {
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
        let (sum, size) = describe(&list);
        let release = format!(
            "Suite: {suite}\nCodename: {suite}\nDate: Sat, 01 Jan 2000 00:00:00 UTC\n\
             SHA256:\n {sum} {size} main/binary-amd64/Packages\n"
        );
        fs::write(dist.join("Release"), release).unwrap();
        self
    }

    /// The packages that a first run on Debian 12 gets, each as `NAME/SUITE`.
    fn first_run(&self, package: Package) -> Result<Vec<String>> {
        let uri = format!("copy:{}", self.0.path().display());
        let archive = Archive {
            release: "bookworm".into(),
            mirror: uri.clone(),
            security_mirror: Some(uri),
            trust: "trusted=yes arch=amd64",
        };
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path());
        package.fetch_default(&archive, &cache)?;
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
    let mirror = Mirror::new();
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
    let mirror = Mirror::new();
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
