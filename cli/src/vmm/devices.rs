// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The devices that the VMM serves: a serial port, the agent's mailbox, the file systems, and reset
//! and power-off.

use std::io;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, bail, ensure};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, SerialState, Trigger};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::layout::{
    PIT_COUNTER_PORT, RESET_PORT, RTC_DATA_PORT, SERIAL_IRQ, SERIAL_PORTS, SLEEP_PORT,
    SLEEP_TYPE_OFF,
};
use super::linked::Linked;
use super::virtio::FileDevice;
use super::vm::Vm;
use crate::console::Console;
use crate::protocol::link::Target;
use crate::protocol::{Header, Kind, Sink, mailbox};

/// What a guest's reset means, given that its kernel resets when it panics.
pub const RESET: &str = "the guest panicked or rebooted before the command finished";

const RESET_COMMAND: u8 = 0xfe;
const SLEEP_ENABLE: u8 = 1 << 5;
const POWER_OFF_COMMAND: u8 = SLEEP_ENABLE | SLEEP_TYPE_OFF << 2;

struct Interrupt(EventFd);

impl Trigger for Interrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

/// The devices, shared by all vCPUs.
pub struct Devices<'a> {
    memory: &'a GuestMemoryMmap,
    serial: Mutex<Serial<Interrupt, NoEvents, &'a mut Console>>,
    sink: Mutex<&'a mut dyn Sink>,
    linked: Option<Mutex<Linked<'a>>>,
    file_bytes: AtomicU64,
    asked_to_end: AtomicBool,
}

impl<'a> Devices<'a> {
    pub fn new(
        vm: &'a Vm,
        serial: &SerialState,
        console: &'a mut Console,
        sink: &'a mut dyn Sink,
        linked: Option<Linked<'a>>,
    ) -> Result<Self> {
        let interrupt = EventFd::new(EFD_NONBLOCK)?;
        vm.fd.register_irqfd(&interrupt, SERIAL_IRQ)?;
        let serial = Serial::from_state(serial, Interrupt(interrupt), NoEvents, console)?;
        Ok(Self {
            memory: &vm.memory,
            serial: Mutex::new(serial),
            sink: Mutex::new(sink),
            linked: linked.map(Mutex::new),
            file_bytes: AtomicU64::default(),
            asked_to_end: AtomicBool::default(),
        })
    }

    /// All the state that the devices have.
    pub fn into_state(self) -> (SerialState, Vec<FileDevice>) {
        let files = self.linked.map(|linked| lock(&linked).files.clone());
        (lock(&self.serial).state(), files.unwrap_or_default())
    }

    /// Types an empty line on the serial port, on which the agent asks for its orders.
    pub fn ring(&self) {
        let mut serial = lock(&self.serial);
        // One that the guest has yet to take will do, and leaves room for Ctrl-D.
        if !serial.state().in_buffer.contains(&b'\n') {
            let _ = serial.enqueue_raw_bytes(b"\n");
        }
    }

    /// Types Ctrl-D on the serial port, on which the agent ends the command and sends its files.
    pub fn ask_to_end(&self) {
        self.asked_to_end.store(true, Ordering::Relaxed);
        // A full queue holds the request already.
        let _ = lock(&self.serial).enqueue_raw_bytes(b"\x04");
    }

    pub fn has_asked_to_end(&self) -> bool {
        self.asked_to_end.load(Ordering::Relaxed)
    }

    /// How many bytes of files the guest has sent.
    pub fn file_bytes(&self) -> u64 {
        self.file_bytes.load(Ordering::Relaxed)
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(match port {
            _ if SERIAL_PORTS.contains(&port) => lock(&self.serial).read(serial_register(port)),
            // Ready for a command.
            RESET_PORT | SLEEP_PORT => 0,
            // With all ones, Linux would wait seconds for these absent clocks to tick.
            PIT_COUNTER_PORT | RTC_DATA_PORT => 0,
            _ => 0xff,
        });
    }

    /// Fails if the write ends the guest's life.
    pub fn write_port(&self, port: u16, data: &[u8]) -> Result<()> {
        match (port, data) {
            (_, &[value]) if SERIAL_PORTS.contains(&port) => {
                lock(&self.serial).write(serial_register(port), value)?;
            }
            (RESET_PORT, [RESET_COMMAND]) => bail!(RESET),
            (SLEEP_PORT, [POWER_OFF_COMMAND]) => {
                bail!("the guest powered off before the command finished")
            }
            _ => {}
        }
        Ok(())
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        data.fill(0xff);
        if let Some(linked) = &self.linked {
            lock(linked).read(address, data);
        }
    }

    /// Breaks if the write delivers the exit status.
    pub fn write_memory(&self, address: u64, data: &[u8]) -> Result<ControlFlow<()>> {
        match (data.try_into().map(u32::from_le_bytes), &self.linked) {
            (Ok(word), _) if address == mailbox::DOORBELL => return self.take_message(word),
            (Ok(word), Some(linked)) => lock(linked).write(address, word, self.memory)?,
            _ => {}
        }
        Ok(ControlFlow::Continue(()))
    }

    fn take_message(&self, word: u32) -> Result<ControlFlow<()>> {
        let Header { kind, len } = Header::decode(word)?;
        ensure!(kind != Kind::Stats, "the guest sent the VMM's own message");
        let mut payload = vec![0; len];
        self.memory
            .read_slice(&mut payload, GuestAddress(mailbox::BUFFER))?;
        match (kind, &self.linked) {
            (Kind::Report, Some(linked)) => {
                let reply = lock(linked).link.call(Target::Caller, &payload)?;
                self.memory
                    .write_slice(&reply, GuestAddress(mailbox::BUFFER))?;
            }
            _ => lock(&self.sink).send(kind, &payload)?,
        }
        if kind == Kind::Files {
            self.file_bytes.fetch_add(len as u64, Ordering::Relaxed);
        }
        Ok(match kind {
            Kind::Exit => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        })
    }
}

fn serial_register(port: u16) -> u8 {
    (port - SERIAL_PORTS.start) as u8
}

/// A vCPU thread's panic stops the others anyway, so poison adds nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vmm::vm::allocate;

    /// Runs `guest` against the devices, and returns the messages that it sent.
    fn with_devices(guest: impl FnOnce(&Devices)) -> Vec<(Kind, Vec<u8>)> {
        let (mut console, mut messages) = (Console::new(false), Vec::new());
        let interrupt = Interrupt(EventFd::new(EFD_NONBLOCK).unwrap());
        guest(&Devices {
            memory: &allocate(1 << 20, None).unwrap(),
            serial: Mutex::new(Serial::new(interrupt, &mut console)),
            sink: Mutex::new(&mut messages),
            linked: None,
            file_bytes: AtomicU64::default(),
            asked_to_end: AtomicBool::default(),
        });
        messages
    }

    #[test]
    fn the_doorbell_delivers_the_buffer() {
        let messages = with_devices(|devices| {
            let buffer = GuestAddress(mailbox::BUFFER);
            devices.memory.write_slice(b"abc", buffer).unwrap();
            let ring = |kind: Kind, len: u32| {
                let word = (kind as u32) << 24 | len;
                devices.write_memory(mailbox::DOORBELL, &word.to_le_bytes())
            };
            assert!(ring(Kind::Stderr, 2).unwrap().is_continue());
            assert!(ring(Kind::Stdout, 0xff_ffff).is_err());
            assert!(ring(Kind::Stats, 1).is_err());
            assert!(devices.write_memory(mailbox::DOORBELL, &[1]).is_ok());
            assert!(ring(Kind::Exit, 1).unwrap().is_break());
        });
        assert_eq!(
            messages,
            [(Kind::Stderr, b"ab".to_vec()), (Kind::Exit, b"a".to_vec())]
        );
    }

    #[test]
    fn only_reset_and_power_off_end_the_guest() {
        with_devices(|devices| {
            let writes = (0..0x800).flat_map(|port| (0..=0xff).map(move |value| (port, value)));
            let fatal = writes.filter(|&(port, value)| {
                devices.read_port(port, &mut [0; 4]);
                devices.write_port(port, &[value]).is_err()
            });
            assert_eq!(Vec::from_iter(fatal), [(0x64, 0xfe), (0x600, 0x34)]);
        });
    }
}
