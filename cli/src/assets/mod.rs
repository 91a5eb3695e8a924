// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The kernel and programs that machines are made of.
//!
//! Each comes from its option, else the cache, else `PATH` if new enough, else Debian's packages.

mod apt;
mod cache;
mod kernel;
mod tool;

use std::path::PathBuf;

use anyhow::{Context, Result};

use self::apt::Package;
pub use self::kernel::HostKernel;
use self::tool::Tool;
pub use self::tool::{Program, output_of};

const KERNEL: Package = Package::backported("linux-image-cloud-amd64").kernel();

/// Debian 12's own kernel, and what `--kernel` calls it.
const OLD_KERNEL: Package = Package::new("linux-image-cloud-amd64")
    .kernel()
    .only_in("bookworm");
const OLD_KERNEL_NAME: &str = "debian-6.1";

const PERF: Tool = Tool {
    name: "perf",
    least_version: Some((6, 12)),
    package: Package::backported("linux-perf"),
};

const BUSYBOX: Tool = Tool::any_version("busybox", "busybox-static");

/// Older versions ignore a nested guest's hardware breakpoints.
const QEMU: Tool = Tool {
    name: "qemu-system-x86_64",
    least_version: Some((10, 0)),
    package: Package::backported("qemu-system-x86"),
};

/// The options that replace what is otherwise found or fetched.
#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Parts (on Debian, fetched into $VM_PMU_CACHE when lacking)")]
pub struct Assets {
    /// The guest's kernel, a bzImage or vmlinux, or debian-6.1 to fetch that one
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
    /// The emulated host's kernel: ROOT/boot/vmlinuz-V, with KVM in ROOT/lib/modules/V
    #[arg(long, value_name = "FILE", env = "VM_PMU_HOST_KERNEL")]
    host_kernel: Option<PathBuf>,
}

impl Assets {
    /// The guest's kernel, as it was named or fetched.
    pub fn kernel_image(&self) -> Result<PathBuf> {
        match &self.kernel {
            Some(name) if name.as_os_str() == OLD_KERNEL_NAME => OLD_KERNEL
                .fetch()
                .and_then(|root| kernel::image_in(&root))
                .with_context(|| format!("cannot get {OLD_KERNEL_NAME}")),
            named => kernel_image(named, "--kernel"),
        }
    }

    /// The guest's kernel, as an uncompressed vmlinux.
    pub fn guest_kernel(&self) -> Result<PathBuf> {
        kernel::vmlinux(&self.kernel_image()?)
    }

    /// The emulated host's kernel.
    pub fn host_kernel(&self) -> Result<HostKernel> {
        HostKernel::beside(&kernel_image(&self.host_kernel, "--host-kernel")?)
    }

    pub fn perf(&self) -> Result<Program> {
        PERF.named_or_found(self.perf.as_deref(), "--perf")
    }

    pub fn busybox(&self) -> Result<Program> {
        BUSYBOX.named_or_found(self.busybox.as_deref(), "--busybox")
    }

    pub fn qemu(&self) -> Result<Program> {
        QEMU.named_or_found(self.qemu.as_deref(), "--qemu")
    }
}

fn kernel_image(named: &Option<PathBuf>, option: &str) -> Result<PathBuf> {
    match named {
        Some(path) => Ok(path.clone()),
        None => KERNEL
            .fetch()
            .and_then(|root| kernel::image_in(&root))
            .with_context(|| format!("install Linux 6.12 or later and name it with {option}")),
    }
}
