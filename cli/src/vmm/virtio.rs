// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A virtio-fs device on the MMIO transport: sections 4.2 and 5.11 of "Virtual I/O Device (VIRTIO)",
//! version 1.2.
//!
//! It serves a queue within the exit that announces it, so no request is ever under way.

use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::GuestMemoryMmap;

use crate::protocol::link::MAX_CALL;

const FEATURES: u64 = 1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_INDIRECT_DESC;
/// Linux takes no more pages in one request than a queue has entries.
const QUEUE_SIZE: u16 = 512;
/// The configuration space has the tag, and then the number of request queues.
const TAG_SIZE: usize = 36;

/// What the driver has said about a queue, and how far the device has come in it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Ring {
    size: u32,
    ready: u32,
    /// The low and high half of each area's address.
    descriptors: [u32; 2],
    available: [u32; 2],
    used: [u32; 2],
    served: u16,
}

impl Ring {
    fn queue(&self) -> Result<Queue> {
        let address = |[low, high]: [u32; 2]| u64::from(high) << 32 | u64::from(low);
        Ok(Queue::try_from(QueueState {
            max_size: QUEUE_SIZE,
            next_avail: self.served,
            next_used: self.served,
            event_idx_enabled: false,
            size: self.size.try_into()?,
            ready: self.ready != 0,
            desc_table: address(self.descriptors),
            avail_ring: address(self.available),
            used_ring: address(self.used),
        })?)
    }
}

/// A device's registers, which are all of its state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FileDevice {
    status: u32,
    feature_word: u32,
    selected: u32,
    /// The queue of high priority, and the one for requests.
    rings: [Ring; 2],
}

impl FileDevice {
    pub fn read(&self, tag: &str, offset: u32, data: &mut [u8]) {
        let ring = self.rings.get(self.selected as usize);
        let word = match offset {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => VIRTIO_ID_FS,
            VIRTIO_MMIO_DEVICE_FEATURES if self.feature_word < 2 => {
                (FEATURES >> (32 * self.feature_word)) as u32
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => ring.map_or(0, |_| QUEUE_SIZE.into()),
            VIRTIO_MMIO_QUEUE_READY => ring.map_or(0, |ring| ring.ready),
            // The interrupt is an edge on a line of its own, and has only this cause.
            VIRTIO_MMIO_INTERRUPT_STATUS => VIRTIO_MMIO_INT_VRING,
            VIRTIO_MMIO_STATUS => self.status,
            // There is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        };
        let bytes = match offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            None => word.to_le_bytes().to_vec(),
            Some(start) => {
                let config = format!("{tag:\0<TAG_SIZE$}\x01").into_bytes();
                config.get(start as usize..).unwrap_or_default().to_vec()
            }
        };
        data.fill(0);
        data.iter_mut().zip(bytes).for_each(|(to, from)| *to = from);
    }

    /// Returns the queue that the write announces.
    pub fn write(&mut self, offset: u32, value: u32) -> Option<usize> {
        let ring = self.rings.get_mut(self.selected as usize);
        let half = offset as usize / 4 % 2;
        match (offset, ring) {
            (VIRTIO_MMIO_QUEUE_NOTIFY, _) => return (value < 2).then_some(value as usize),
            (VIRTIO_MMIO_STATUS, _) if value == 0 => *self = Self::default(),
            (VIRTIO_MMIO_STATUS, _) => self.status = value,
            (VIRTIO_MMIO_DEVICE_FEATURES_SEL, _) => self.feature_word = value,
            (VIRTIO_MMIO_QUEUE_SEL, _) => self.selected = value,
            (VIRTIO_MMIO_QUEUE_NUM, Some(ring)) => ring.size = value,
            (VIRTIO_MMIO_QUEUE_READY, Some(ring)) => (ring.ready, ring.served) = (value, 0),
            (VIRTIO_MMIO_QUEUE_DESC_LOW | VIRTIO_MMIO_QUEUE_DESC_HIGH, Some(ring)) => {
                ring.descriptors[half] = value;
            }
            (VIRTIO_MMIO_QUEUE_AVAIL_LOW | VIRTIO_MMIO_QUEUE_AVAIL_HIGH, Some(ring)) => {
                ring.available[half] = value;
            }
            (VIRTIO_MMIO_QUEUE_USED_LOW | VIRTIO_MMIO_QUEUE_USED_HIGH, Some(ring)) => {
                ring.used[half] = value;
            }
            _ => {}
        }
        None
    }

    /// Has `server` answer the requests that are in a queue now.
    pub fn serve(
        &mut self,
        index: usize,
        memory: &GuestMemoryMmap,
        mut server: impl FnMut(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<()> {
        const BAD: &str = "the guest's queue of requests for files is invalid";
        let ring = &mut self.rings[index];
        let mut queue = ring.queue().context(BAD)?;
        for chain in Vec::from_iter(queue.iter(memory).context(BAD)?) {
            let (head, mut reader) = (
                chain.head_index(),
                chain.clone().reader(memory).context(BAD)?,
            );
            ensure!(reader.available_bytes() <= MAX_CALL, BAD);
            let mut request = vec![0; reader.available_bytes()];
            reader.read_exact(&mut request)?;
            let reply = server(&request)?;
            let written = chain.writer(memory).context(BAD)?.write(&reply)?;
            queue.add_used(memory, head, written as u32).context(BAD)?;
            ring.served = ring.served.wrapping_add(1);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    const DESCRIPTORS: u32 = 0x1000;
    const AVAILABLE: u32 = 0x2000;
    const USED: u32 = 0x3000;

    fn set_up() -> (FileDevice, GuestMemoryMmap) {
        let mut device = FileDevice::default();
        for (offset, value) in [
            (VIRTIO_MMIO_QUEUE_SEL, 1),
            (VIRTIO_MMIO_QUEUE_NUM, 8),
            (VIRTIO_MMIO_QUEUE_DESC_LOW, DESCRIPTORS),
            (VIRTIO_MMIO_QUEUE_AVAIL_LOW, AVAILABLE),
            (VIRTIO_MMIO_QUEUE_USED_LOW, USED),
            (VIRTIO_MMIO_QUEUE_READY, 1),
        ] {
            assert_eq!(device.write(offset, value), None);
        }
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 0x8000)]);
        (device, memory.unwrap())
    }

    #[test]
    fn a_request_is_served_once_also_across_a_snapshot() {
        let (mut device, memory) = set_up();
        let at = |address: u32| GuestAddress(address.into());
        // Three bytes to read, then room for four. The flags are NEXT and WRITE.
        let chain: [u64; 4] = [0x4000, 1 << 48 | 1 << 32 | 3, 0x5000, 2 << 32 | 4];
        memory.write_obj(chain, at(DESCRIPTORS)).unwrap();
        memory.write_slice(b"abc", at(0x4000)).unwrap();
        memory.write_obj([0u16, 1, 0], at(AVAILABLE)).unwrap();
        assert_eq!(device.write(VIRTIO_MMIO_QUEUE_NOTIFY, 1), Some(1));
        device
            .serve(1, &memory, |request| Ok(request.repeat(2)))
            .unwrap();
        assert_eq!(memory.read_obj::<[u8; 5]>(at(0x5000)).unwrap(), *b"abca\0");
        assert_eq!(
            memory.read_obj::<[u32; 3]>(at(USED)).unwrap(),
            [1 << 16, 0, 4]
        );

        let saved = serde_json::to_string(&device).unwrap();
        let mut device: FileDevice = serde_json::from_str(&saved).unwrap();
        device
            .serve(1, &memory, |_| panic!("served twice"))
            .unwrap();
    }

    #[test]
    fn random_registers_and_queues_end_in_bounded_work_or_an_error() {
        let (mut rng, mut served) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..3000 {
            let (mut device, memory) = set_up();
            for address in [DESCRIPTORS, AVAILABLE] {
                let bytes = [(); 128].map(|()| rng.u8(..8) * u8::from(rng.u8(..4) == 0));
                memory
                    .write_slice(&bytes, GuestAddress(address.into()))
                    .unwrap();
            }
            device.write(rng.u32(..0x140), rng.u32(..) >> rng.u32(..32));
            device.read("tag", rng.u32(..0x140), &mut [0; 8][..rng.usize(..=8)]);
            let before = served;
            let _ = device.serve(1, &memory, |_| {
                served += 1;
                Ok(vec![1; 64])
            });
            assert!(served - before <= QUEUE_SIZE);
        }
        assert!(served > 100, "{served}");
    }
}
