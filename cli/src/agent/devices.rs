// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The emulated host's devices: KVM, and the port for messages.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::protocol::job::KVM_GROUP;

/// The emulated host's virtio serial port.
const PORT: &str = "/dev/vport0p1";

pub fn set_up_kvm() -> Result<()> {
    // Polling in an idle vCPU would burn the real host's time.
    fs::write("/sys/module/kvm/parameters/halt_poll_ns", "0").context("the kernel lacks KVM")?;
    // A guest in shared memory would otherwise fault it in by small pages after each respawn.
    let _ = fs::write(
        "/sys/kernel/mm/transparent_hugepage/shmem_enabled",
        "advise",
    );
    chown("/dev/kvm", None, Some(KVM_GROUP))?;
    Ok(fs::set_permissions(
        "/dev/kvm",
        Permissions::from_mode(0o660),
    )?)
}

/// The driver adds the port some time after it finds the device.
pub fn open_port() -> Result<File> {
    for _ in 0..1000 {
        match File::options().read(true).write(true).open(PORT) {
            Ok(port) => return Ok(port),
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
    }
    bail!("cannot open {PORT}; the kernel needs CONFIG_VIRTIO_PCI_LEGACY and CONFIG_VIRTIO_CONSOLE")
}
