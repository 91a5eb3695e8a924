// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Makes a bare kernel fit to run a command.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::{io, mem};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount, mount_remount};
use rustix::system::{finit_module, sethostname};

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
    let _ = start_loopback();

    for (name, target) in [("fd", ""), ("stdin", "0"), ("stdout", "1"), ("stderr", "2")] {
        std::os::unix::fs::symlink(format!("/proc/self/fd/{target}"), format!("/dev/{name}"))?;
    }
    let name = job
        .view
        .as_ref()
        .map(|view| view.host_name.as_encoded_bytes());
    sethostname(name.unwrap_or(b"vm-pmu"))?;
    for (name, value) in &job.sysctls {
        // A kernel without perf events has none of their sysctls, and perf will say so.
        match fs::write(Path::new("/proc/sys").join(name), value) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => result.with_context(|| format!("cannot set {name}"))?,
        }
    }
    if job.view.is_none() {
        fs::create_dir_all(job.working_folder())?;
        for dir in [job.working_folder(), Path::new("/tmp")] {
            fs::set_permissions(dir, Permissions::from_mode(0o1777))?;
        }
    }
    Ok(())
}

pub fn load_modules(job: &Job) -> Result<()> {
    job.modules.iter().try_for_each(|module| {
        finit_module(File::open(module)?, c"", 0)
            .with_context(|| format!("cannot load {}", module.display()))
    })
}

fn start_loopback() -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    // SAFETY: The struct holds only numbers, and the call only reads it.
    unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as i16;
        match libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Whether the kernel has killed a process for want of memory.
pub fn ran_out_of_memory() -> bool {
    let totals = fs::read_to_string("/proc/vmstat").unwrap_or_default();
    let mut kills = totals
        .lines()
        .filter_map(|line| line.strip_prefix("oom_kill "));
    kills.any(|count| count != "0")
}
