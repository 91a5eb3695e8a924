// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vm-pmu emulate`: runs any command in the emulated host.

use std::path::Path;

use anyhow::Result;

use super::machine::MachineArgs;
use crate::emulated::{Machine, add_kvm};
use crate::image::{self, MIB};
use crate::protocol::Receiver;

/// Where the emulated host has the guest's kernel.
const GUEST_KERNEL: &str = "/boot/vmlinux";

/// Returns the command's exit status.
pub fn emulate(args: &MachineArgs) -> Result<u8> {
    let (mut image, perf) = args.image()?;
    // The end of a kernel's name says where its modules are.
    image.add_file("/boot/vmlinux-guest", args.assets.guest_kernel()?);
    image.add_link(GUEST_KERNEL, "vmlinux-guest");
    image.add_modules("/lib/modules/guest", args.assets.guest_modules()?);
    let (kernel, mut job) = add_kvm(&args.assets, &mut image, args.command.clone())?;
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
        timeout: args.timeout_for(memory, false),
        append: args.append.clone(),
        console: args.console,
        link: None,
    };
    let mut receiver = Receiver::standard(args.out.as_deref(), None)?;
    let ran = machine.run(&mut receiver);
    receiver.finish(ran)
}
