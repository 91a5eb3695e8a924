// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Fetches packages straight from a Debian mirror, for systems whose apt knows none or that have no apt.
//!
//! Debian's key signs a suite's `InRelease`, which has the SHA-256 of the list of packages, which has
//! that of each package. Unlike apt, this takes a list however old it is.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::archive::{Suite, is_kernel_part};

/// The variable that names the mirror.
pub const VARIABLE: &str = "VM_PMU_MIRROR";

/// "Debian Archive Automatic Signing Key (13/trixie)", from the package debian-archive-keyring. It
/// signs Debian 12 too.
const DEBIANS_KEY: &[u8] = include_bytes!("debian-13-archive-key.gpg");
const LIST: &str = "main/binary-amd64/Packages.xz";
const MAX_IN_RELEASE: u64 = 8 << 20;

/// A file on the mirror.
struct Item {
    path: String,
    size: u64,
    sha256: String,
}

struct Listed {
    item: Item,
    /// For each need, the packages that would meet it.
    needs: Vec<Vec<String>>,
}

pub struct Mirror {
    url: String,
    key: Vec<u8>,
}

impl Mirror {
    pub fn new(url: &str) -> Result<Self> {
        let url = url.trim().trim_end_matches('/');
        ensure!(
            url.starts_with("http://"),
            "{VARIABLE} must start with http://; Debian's signature protects the files"
        );
        Ok(Self::signed_by(url, DEBIANS_KEY))
    }

    pub(super) fn signed_by(url: &str, key: &[u8]) -> Self {
        let (url, key) = (url.into(), key.into());
        Self { url, key }
    }

    /// Unpacks a package into `root`, with all that it needs or, for a `kernel`, with its own parts.
    pub fn unpack(&self, suite: &Suite, name: &str, kernel: bool, root: &Path) -> Result<()> {
        let mut listed = self.list(&suite.to_string())?;
        ensure!(listed.contains_key(name), "the mirror lacks it");
        if suite.is_backports() {
            let backports = std::mem::replace(&mut listed, self.list(suite.release())?);
            listed.extend(backports);
        }
        let (mut chosen, mut open) = (BTreeSet::new(), vec![name]);
        while let Some(name) = open.pop() {
            if chosen.insert(name) {
                let first = listed[name]
                    .needs
                    .iter()
                    .filter_map(|need| need.iter().find(|name| listed.contains_key(*name)));
                open.extend(
                    first
                        .map(String::as_str)
                        .filter(|name| !kernel || is_kernel_part(name)),
                );
            }
        }
        for (number, name) in (1..).zip(&chosen) {
            let item = &listed[*name].item;
            log::info!(
                "  {number} of {}: {name} [{} kB]",
                chosen.len(),
                item.size / 1000
            );
            extract(&self.verified(item)?, root)
                .with_context(|| format!("cannot unpack {name}"))?;
        }
        Ok(())
    }

    fn get(&self, path: &str, limit: u64) -> Result<Vec<u8>> {
        let (url, patience) = (
            format!("{}/{path}", self.url),
            Some(Duration::from_secs(30)),
        );
        let request = ureq::get(&url)
            .config()
            .timeout_connect(patience)
            .timeout_recv_response(patience);
        let request = request
            .timeout_recv_body(Some(Duration::from_secs(1800)))
            .build();
        let body = request.call().and_then(|reply| {
            reply
                .into_body()
                .with_config()
                .limit(limit + 1)
                .read_to_vec()
        });
        body.with_context(|| format!("cannot get {url}"))
    }

    fn verified(&self, item: &Item) -> Result<Vec<u8>> {
        let bytes = self.get(&item.path, item.size)?;
        let sha256: String = Sha256::digest(&bytes)
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        ensure!(
            sha256 == item.sha256,
            "{} does not have the SHA-256 that Debian has signed",
            item.path
        );
        Ok(bytes)
    }

    /// The text of an `InRelease` that the key has signed. Other keys sign it too, so the status of
    /// `gpgv` says nothing.
    fn signed_text(&self, in_release: &[u8]) -> Result<String> {
        let folder = tempfile::tempdir()?;
        let [key, signed, text] =
            ["key.gpg", "signed", "text"].map(|name| folder.path().join(name));
        std::fs::write(&key, &self.key)?;
        std::fs::write(&signed, in_release)?;
        let mut gpgv = Command::new("gpgv");
        gpgv.args(["--status-fd", "1", "--keyring"]).arg(key);
        let output = gpgv.arg("--output").arg(&text).arg(signed).output();
        let status = output
            .context("cannot start gpgv, which checks Debian's signature")?
            .stdout;
        let status = String::from_utf8_lossy(&status);
        let lines = |word: &str| {
            status
                .lines()
                .filter(|line| line.split(' ').nth(1) == Some(word))
                .count()
        };
        ensure!(
            lines("GOODSIG") > 0 && lines("BADSIG") == 0 && lines("PLAINTEXT") <= 1,
            "Debian has not signed the mirror's list"
        );
        Ok(std::fs::read_to_string(text)?)
    }

    fn list(&self, suite: &str) -> Result<BTreeMap<String, Listed>> {
        let release =
            self.signed_text(&self.get(&format!("dists/{suite}/InRelease"), MAX_IN_RELEASE)?)?;
        let is_named = ["Suite", "Codename"]
            .iter()
            .any(|key| field(&release, key) == Some(suite));
        ensure!(is_named, "the mirror's {suite} is another suite");
        let sums = release
            .split_once("\nSHA256:\n")
            .map_or("", |(_, sums)| sums);
        let item =
            sums.lines()
                .find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
                    [sha256, size, LIST] => Some(Item {
                        path: format!("dists/{suite}/{LIST}"),
                        size: size.parse().ok()?,
                        sha256: sha256.into(),
                    }),
                    _ => None,
                });
        log::info!("  the list of {suite}");
        let list = unxz(&self.verified(&item.context("the suite has no packages for amd64")?)?)?;
        Ok(String::from_utf8(list)?
            .split("\n\n")
            .filter_map(parse_stanza)
            .collect())
    }
}

fn field<'a>(stanza: &'a str, key: &str) -> Option<&'a str> {
    stanza
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(": "))
}

fn parse_stanza(stanza: &str) -> Option<(String, Listed)> {
    // A need looks like `python3:any (>= 3.11) | pypy3`.
    let name = |choice: &str| choice.trim().split([' ', ':']).next().map(String::from);
    let needs = ["Pre-Depends", "Depends"]
        .into_iter()
        .filter_map(|key| field(stanza, key));
    let needs = needs.flat_map(|needs| needs.split(','));
    let listed = Listed {
        item: Item {
            path: field(stanza, "Filename")?.into(),
            size: field(stanza, "Size")?.parse().ok()?,
            sha256: field(stanza, "SHA256")?.into(),
        },
        needs: needs
            .map(|need| need.split('|').filter_map(name).collect())
            .collect(),
    };
    Some((field(stanza, "Package")?.into(), listed))
}

fn unxz(mut packed: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    lzma_rs::xz_decompress(&mut packed, &mut bytes)?;
    Ok(bytes)
}

/// Unpacks the files of a `.deb`.
fn extract(deb: &[u8], root: &Path) -> Result<()> {
    let mut members = ar::Archive::new(deb);
    while let Some(mut member) = members.next_entry().transpose()? {
        let name = String::from_utf8_lossy(member.header().identifier()).into_owned();
        if let Some(packing) = name.strip_prefix("data.tar") {
            let mut bytes = Vec::new();
            member.read_to_end(&mut bytes)?;
            let files = match packing {
                "" => bytes,
                ".xz" => unxz(&bytes)?,
                _ => bail!("it is packed as {packing}"),
            };
            return Ok(tar::Archive::new(&files[..]).unpack(root)?);
        }
    }
    bail!("it has no files")
}
