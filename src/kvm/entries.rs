// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! How often the processor has entered a vCPU, which is mostly without the VMM's knowledge.
//!
//! KVM counts the exit that ends each entry (Linux's KVM API, `KVM_GET_STATS_FD`).

use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use kvm_bindings::{KVMIO, kvm_stats_desc};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl;
use vmm_sys_util::ioctl_io_nr;
use zerocopy::IntoBytes;

ioctl_io_nr!(KVM_GET_STATS_FD, KVMIO, 0xce);

const NAME: &[u8; 6] = b"exits\0";

/// The file with a vCPU's statistics, and the place of its exits there.
#[derive(Clone, Debug)]
pub(super) struct Entries(Arc<File>, u64);

impl Entries {
    pub(super) fn open(vcpu: &VcpuFd) -> io::Result<Self> {
        // SAFETY: the request takes no argument.
        let file = match unsafe { ioctl(vcpu, KVM_GET_STATS_FD()) } {
            ..0 => return Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, so nothing else owns it.
            fd => unsafe { File::from_raw_fd(fd) },
        };
        let mut header = [0_u32; 6];
        file.read_exact_at(header.as_mut_bytes(), 0)?;
        let [_, name_size, number, _, descriptions, data] = header.map(u64::from);
        let size = size_of::<kvm_stats_desc>() as u64;
        for start in (0..number).map(|place| descriptions + place * (size + name_size)) {
            let (mut name, mut offset) = ([0; NAME.len()], 0_u32);
            file.read_exact_at(&mut name, start + size)?;
            if name == *NAME {
                let field = std::mem::offset_of!(kvm_stats_desc, offset) as u64;
                file.read_exact_at(offset.as_mut_bytes(), start + field)?;
                return Ok(Self(Arc::new(file), data + u64::from(offset)));
            }
        }
        Err(io::ErrorKind::NotFound.into())
    }

    pub(super) fn count(&self) -> Option<u64> {
        let mut count = 0_u64;
        self.0.read_exact_at(count.as_mut_bytes(), self.1).ok()?;
        Some(count)
    }
}
