// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The kernel and programs that machines are made of.
//!
//! Each comes from its option, else the cache, else `PATH` if new enough, else the packages of
//! Debian or Ubuntu. `--debian` narrows that to one suite's packages.

mod apt;
mod archive;
mod cache;
mod kernel;
mod mirror;
mod modules;
mod package;
mod program;
pub mod symbols;
mod symtab;
mod tool;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use self::archive::Suite;
pub use self::modules::Module;
use self::package::Package;
pub use self::program::{LIBRARY_FOLDERS, Program, output_of};
use self::tool::Tool;

const PERF: Tool = Tool {
    name: "perf",
    least_version: Some((6, 12)),
    package: Package::Recent("linux-perf"),
};

const BUSYBOX: Tool = Tool::any_version("busybox", "busybox-static");

/// Older versions ignore a nested guest's hardware breakpoints.
const QEMU: Tool = Tool {
    name: "qemu-system-x86_64",
    least_version: Some((10, 0)),
    package: Package::Recent("qemu-system-x86"),
};

/// A kernel for the emulated host, uncompressed.
pub struct HostKernel {
    pub vmlinux: PathBuf,
    /// In loading order.
    pub modules: Vec<Module>,
}

/// The options that replace what is otherwise found or fetched.
#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Parts (fetched into $VM_PMU_CACHE when lacking)")]
pub struct Assets {
    /// Take the kernels, perf and QEMU from this suite, such as trixie or trixie-backports
    #[arg(long, value_name = "SUITE", env = "VM_PMU_DEBIAN")]
    debian: Option<Suite>,
    /// The guest's kernel: a bzImage or vmlinux, or debian-SUITE or debian-6.1 to fetch that one
    #[arg(long, value_name = "FILE", env = "VM_PMU_KERNEL")]
    kernel: Option<PathBuf>,
    /// The guest's perf
    #[arg(long, value_name = "FILE", env = "VM_PMU_PERF")]
    perf: Option<PathBuf>,
    /// The guest's BusyBox
    #[arg(long, value_name = "FILE", env = "VM_PMU_BUSYBOX")]
    busybox: Option<PathBuf>,
    /// The emulated host's qemu-system-x86_64, version 10 or later
    #[arg(long, value_name = "FILE", env = "VM_PMU_QEMU")]
    qemu: Option<PathBuf>,
    /// The emulated host's kernel: ROOT/boot/vmlinuz-V, with KVM in ROOT/lib/modules/V, or
    /// debian-SUITE
    #[arg(long, value_name = "FILE", env = "VM_PMU_HOST_KERNEL")]
    host_kernel: Option<PathBuf>,
}

impl Assets {
    /// The guest's kernel, as it was named or fetched.
    pub fn kernel_image(&self) -> Result<PathBuf> {
        self.image(self.kernel.as_deref(), "--kernel")
    }

    /// The guest's kernel, as an uncompressed vmlinux.
    pub fn guest_kernel(&self) -> Result<PathBuf> {
        kernel::vmlinux(&self.kernel_image()?)
    }

    /// The modules with which the guest mounts the host's files.
    pub fn guest_modules(&self) -> Result<Vec<Module>> {
        modules::beside(
            &self.kernel_image()?,
            &["virtio_mmio", "virtiofs", "overlay"],
        )
    }

    /// The options with which `vm-pmu perf` runs the same perf, each followed by a space.
    pub fn perf_options(&self) -> String {
        match (&self.perf, &self.debian) {
            (Some(perf), _) => format!("--perf {perf:?} "),
            (None, Some(suite)) => format!("--debian {suite} "),
            (None, None) => String::new(),
        }
    }

    /// The emulated host's kernel.
    pub fn host_kernel(&self) -> Result<HostKernel> {
        let image = self.image(self.host_kernel.as_deref(), "--host-kernel")?;
        Ok(HostKernel {
            vmlinux: kernel::vmlinux(&image)?,
            modules: modules::beside(&image, &["virtio_pci", "virtio_console", "kvm_amd"])?,
        })
    }

    pub fn perf(&self) -> Result<Program> {
        let perf = PERF.named_or_found(self.perf.as_deref(), "--perf", self.debian.as_ref());
        perf.map(Program::with_its_system)
    }

    pub fn busybox(&self) -> Result<Program> {
        BUSYBOX.named_or_found(self.busybox.as_deref(), "--busybox", None)
    }

    pub fn qemu(&self) -> Result<Program> {
        let qemu = QEMU.named_or_found(self.qemu.as_deref(), "--qemu", self.debian.as_ref());
        qemu.map(Program::with_its_system)
    }

    /// The kernel that was `named` with `option`, or else the default one.
    fn image(&self, named: Option<&Path>, option: &str) -> Result<PathBuf> {
        let fetch = |suite| kernel::image_in(&Package::Kernel.fetch(suite)?);
        let Some(name) = named else {
            return fetch(self.debian.as_ref())
                .with_context(|| format!("install Linux 6.12 or later and name it with {option}"));
        };
        match suite_of_kernel(name) {
            Some(suite) => {
                fetch(Some(&suite)).with_context(|| format!("{option} {}", name.display()))
            }
            None => Ok(name.to_owned()),
        }
    }
}

/// The suite that a name such as `debian-trixie` stands for, unless a file has that name.
fn suite_of_kernel(name: &Path) -> Option<Suite> {
    match name.to_str()?.strip_prefix("debian-")? {
        "6.1" => Some(Suite::named("bookworm")),
        suite => suite.parse().ok().filter(|_| !name.is_file()),
    }
}
