// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs this program again, in the emulated host.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use super::kvm::add_kvm;
use super::qemu::Machine;
use crate::assets::Assets;
use crate::image::{self, Image, MIB, least_memory};
use crate::protocol::link::Ends;
use crate::protocol::timeout::Timeout;
use crate::protocol::{Decoder, Kind, Receiver, Sink};
use crate::{input, vmm};

/// How much longer than its guest the emulated host may run, to boot and to report.
const EXTRA_TIME: Duration = Duration::from_secs(60);

/// Runs a subcommand of this program in the emulated host, where its host is `kvm`.
pub struct Rerun<'a> {
    assets: &'a Assets,
    image: Image,
    files: usize,
    cpus: u8,
    guest_memory: u64,
    guest_timeout: Option<Timeout>,
    link: Option<Ends>,
}

impl<'a> Rerun<'a> {
    pub fn new(assets: &'a Assets) -> Result<Self> {
        Ok(Self {
            assets,
            image: Image::agent()?,
            files: 0,
            cpus: 1,
            guest_memory: 0,
            guest_timeout: None,
            link: None,
        })
    }

    /// Makes room for a guest and brings its files, whose paths in `guest` become the copies'.
    pub fn bring_guest(&mut self, guest: &mut vmm::Config) -> Result<()> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        self.cpus = guest.cpus.min(cores.try_into().unwrap_or(u8::MAX));
        self.guest_memory = guest.memory;
        self.guest_timeout = guest.timeout;
        self.link = guest.link.as_mut().map(|link| {
            let [calls, replies, bell] = [2, 2, 3].map(|port| format!("/dev/vport0p{port}").into());
            std::mem::replace(
                link,
                Ends {
                    calls,
                    replies,
                    bell,
                },
            )
        });
        let boot_files = [&mut guest.kernel, &mut guest.initramfs];
        for file in boot_files.into_iter().chain(guest.pmu.files_mut()) {
            *file = self.bring(file)?;
        }
        Ok(())
    }

    /// Brings a file along, and returns its path inside.
    fn bring(&mut self, file: &Path) -> Result<PathBuf> {
        input::open(file, input::MAX_SIZE)
            .with_context(|| format!("cannot use {}", file.display()))?;
        self.files += 1;
        // Messages about the file then still name it.
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let inside = PathBuf::from(format!("/run/vm-pmu/files/{}/{name}", self.files));
        self.image.add_file(&inside, file);
        Ok(inside)
    }

    /// Runs `vm-pmu ARGS` and returns its exit status. Its standard error arrives on ours, and so
    /// does its standard output, unless it holds `messages`.
    pub fn run(mut self, args: &[&str], messages: Option<&mut dyn Sink>) -> Result<u8> {
        let command = [&[image::VM_PMU], args].concat();
        let command = command.into_iter().map(OsString::from).collect();
        let (kernel, job) = add_kvm(self.assets, &mut self.image, command)?;
        let initramfs = self.image.pack(&job)?;
        let machine = Machine {
            qemu: self.assets.qemu()?,
            kernel,
            cpus: self.cpus,
            memory: rerun_memory(initramfs.size(), self.guest_memory),
            initramfs,
            timeout: self
                .guest_timeout
                .map(|guest| Timeout::plain(guest.longest() + EXTRA_TIME)),
            append: Vec::new(),
            console: false,
            link: self.link,
        };
        let mut relay = Relay {
            receiver: Receiver::standard(None, None)?,
            stdout: messages.map(Decoder::new),
        };
        self.guest_timeout.inspect(|guest| guest.limit_output());
        let ran = machine.run(&mut relay);
        relay.receiver.finish(ran)
    }
}

/// Room for the files and the guest, and for the page tables and other records of the latter.
fn rerun_memory(image: u64, guest: u64) -> u64 {
    least_memory(image) + (guest + guest / 32).next_multiple_of(2 * MIB)
}

/// A receiver whose standard output may carry the messages of a guest.
struct Relay<'a> {
    receiver: Receiver,
    stdout: Option<Decoder<'a>>,
}

impl Sink for Relay<'_> {
    fn send(&mut self, kind: Kind, payload: &[u8]) -> Result<()> {
        match (kind, &mut self.stdout) {
            (Kind::Stdout, Some(decoder)) => decoder.feed(payload),
            _ => self.receiver.send(kind, payload),
        }
    }
}
