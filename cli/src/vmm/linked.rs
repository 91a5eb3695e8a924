// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The devices whose work is done at the other end of the link: the file systems, and the agent's
//! reports.

use anyhow::{Context, Result};
use kvm_ioctls::VmFd;
use vm_memory::GuestMemoryMmap;

use super::layout::{FILE_DEVICE_SIZE, FILE_DEVICES};
use super::virtio::FileDevice;
use crate::protocol::link::{Link, Target};

pub struct Linked<'a> {
    pub vm: &'a VmFd,
    pub link: Link,
    /// None for an isolated guest.
    pub files: Vec<FileDevice>,
}

impl Linked<'_> {
    /// The file system that has a register at `address`, and the register's offset.
    fn find(&self, address: u64) -> Option<(usize, u32)> {
        (0..self.files.len()).find_map(|index| {
            let offset = u32::try_from(address)
                .ok()?
                .checked_sub(FILE_DEVICES[index].0)?;
            (offset < FILE_DEVICE_SIZE).then_some((index, offset))
        })
    }

    pub fn read(&self, address: u64, data: &mut [u8]) {
        if let Some((index, offset)) = self.find(address) {
            self.files[index].read(Target::SHARES[index].1, offset, data);
        }
    }

    pub fn write(&mut self, address: u64, value: u32, memory: &GuestMemoryMmap) -> Result<()> {
        let Some((index, offset)) = self.find(address) else {
            return Ok(());
        };
        if let Some(queue) = self.files[index].write(offset, value) {
            let server = |request: &[u8]| self.link.call(Target::SHARES[index].0, request);
            self.files[index].serve(queue, memory, server)?;
            for level in [true, false] {
                (self.vm.set_irq_line(FILE_DEVICES[index].1, level))
                    .context("cannot interrupt the guest")?;
            }
        }
        Ok(())
    }
}
