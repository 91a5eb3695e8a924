// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The emulated host: Linux with stock kvm-amd on QEMU's emulated CPU, for machines without KVM.

pub mod heartbeat;
pub mod injection;
mod qemu;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use self::qemu::Machine;
pub use self::qemu::qemu_command;
use crate::agent::{Job, Role};
use crate::args::{MIB, MachineArgs, least_memory};
use crate::assets::Assets;
use crate::channel::{Decoder, Kind, Receiver, Sink};
use crate::image::{self, Image};
use crate::timeout::Timeout;
use crate::{input, vmm};

/// Where `emulate` has the guest's kernel.
const GUEST_KERNEL: &str = "/boot/vmlinux";
/// How much longer than its guest the emulated host may run, to boot and to report.
const EXTRA_TIME: Duration = Duration::from_secs(60);

/// `vm-pmu emulate`: runs any command in the emulated host, and returns its exit status.
pub fn emulate(args: &MachineArgs) -> Result<u8> {
    let mut image = Image::new(&args.assets)?;
    let perf = image.add_perf(&args.assets.perf()?)?;
    image.add_file(GUEST_KERNEL, args.assets.guest_kernel()?);
    for path in &args.copy {
        image.copy(path)?;
    }
    let (kernel, mut job) = prepare(&args.assets, &mut image, args.command.clone())?;
    job.send_files = args.out.is_some();
    for (name, path) in [
        ("VM_PMU_KERNEL", Path::new(GUEST_KERNEL)),
        ("VM_PMU_PERF", &perf),
        ("VM_PMU_BUSYBOX", Path::new(image::BUSYBOX)),
    ] {
        job.env.push((name.into(), path.into()));
    }
    let initramfs = image.pack(&job)?;
    let memory = args.memory_for(initramfs.size(), 2048 * MIB)?;
    let machine = Machine {
        qemu: args.assets.qemu()?,
        kernel,
        cpus: args.cpus,
        memory,
        initramfs,
        timeout: args.timeout_for(memory),
        append: args.append.clone(),
        console: args.console,
    };
    let mut receiver = Receiver::standard(args.out.as_deref(), None)?;
    let ran = machine.run(&mut receiver);
    receiver.finish(ran)
}

/// Adds KVM to `image`. Returns the kernel that it belongs to, and a job that loads it.
fn prepare(assets: &Assets, image: &mut Image, command: Vec<OsString>) -> Result<(PathBuf, Job)> {
    let kernel = assets.host_kernel()?;
    let mut modules = Vec::new();
    for (index, source) in kernel.modules.iter().enumerate() {
        let path = PathBuf::from(format!("/run/vm-pmu/modules/{index}.ko"));
        image.add_file(&path, source);
        modules.push(path);
    }
    let mut job = Job::new(Role::EmulatedHost { modules }, command);
    job.env.push(("VM_PMU_HOST".into(), "kvm".into()));
    Ok((kernel.vmlinux, job))
}

/// Runs a subcommand of this program in the emulated host, where its host is `kvm`.
pub struct Rerun<'a> {
    assets: &'a Assets,
    image: Image,
    files: usize,
    cpus: u8,
    guest_memory: u64,
    guest_timeout: Option<Timeout>,
}

impl<'a> Rerun<'a> {
    pub fn new(assets: &'a Assets) -> Result<Self> {
        Ok(Self {
            assets,
            image: Image::new(assets)?,
            files: 0,
            cpus: 1,
            guest_memory: 0,
            guest_timeout: None,
        })
    }

    /// Makes room for a guest and brings its files, whose paths in `guest` become the copies'.
    pub fn bring_guest(&mut self, guest: &mut vmm::Config) -> Result<()> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        self.cpus = guest.cpus.min(cores.try_into().unwrap_or(u8::MAX));
        self.guest_memory = guest.memory;
        self.guest_timeout = guest.timeout;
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
        let (kernel, job) = prepare(self.assets, &mut self.image, command)?;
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
