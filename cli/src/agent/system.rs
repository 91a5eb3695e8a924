// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Makes a bare kernel fit to run a command.

use std::ffi::CStr;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount, mount_remount};
use rustix::system::sethostname;

use crate::protocol::job::Job;

/// Mounts the kernel's file systems, and applies the job's settings.
pub fn set_up(job: &Job) -> Result<()> {
    let mount_at = |kind: &str, path: &str| {
        fs::create_dir_all(path)
            .and_then(|()| Ok(mount(kind, path, kind, MountFlags::empty(), None::<&CStr>)?))
            .with_context(|| format!("cannot mount {path}"))
    };
    mount_at("proc", "/proc")?;
    mount_at("sysfs", "/sys")?;
    mount_at("devtmpfs", "/dev")?;
    // A kernel may lack any of these, and most commands need none.
    let _ = mount_at("tmpfs", "/dev/shm");
    let _ = mount_at("devpts", "/dev/pts");
    let _ = mount_at("debugfs", "/sys/kernel/debug");
    let _ = mount_at("tracefs", "/sys/kernel/tracing");
    let _ = mount_remount("/", MountFlags::empty(), "size=90%");
    let _ = Command::new("/bin/busybox")
        .args(["ip", "link", "set", "lo", "up"])
        .status();

    for (name, target) in [("fd", ""), ("stdin", "0"), ("stdout", "1"), ("stderr", "2")] {
        std::os::unix::fs::symlink(format!("/proc/self/fd/{target}"), format!("/dev/{name}"))?;
    }
    sethostname(b"vm-pmu")?;
    if let Some(date) = job.date {
        rustix::time::clock_settime(rustix::time::ClockId::Realtime, date.try_into()?)?;
    }
    for (name, value) in &job.sysctls {
        // A kernel without perf events has none of their sysctls, and perf will say so.
        match fs::write(Path::new("/proc/sys").join(name), value) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => result.with_context(|| format!("cannot set {name}"))?,
        }
    }
    fs::create_dir_all(job.working_folder())?;
    for dir in [job.working_folder(), Path::new("/tmp")] {
        fs::set_permissions(dir, Permissions::from_mode(0o1777))?;
    }
    Ok(())
}
