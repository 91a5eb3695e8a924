// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs QEMU.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::net::{SendFlags, send};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use crate::assets::Program;
use crate::console::Console;
use crate::exit::{self, TimedOut};
use crate::image::{Initramfs, MIB, kernel_args};
use crate::protocol::link::Ends;
use crate::protocol::timeout::Timeout;
use crate::protocol::{Decoder, MAX_PAYLOAD, Sink};
use crate::signals;

/// The longest that an interrupt waits if QEMU loses it. The agent's `heartbeat` says why.
const HEARTBEAT: Duration = Duration::from_millis(100);

/// Keeps a virtio device's registers out of the memory map. Linux unmaps each device for a moment
/// as it boots, and QEMU aborts if another CPU acknowledges an interrupt while that map changes.
const PORT_IO_ONLY: &str = "disable-modern=on,vectors=0";

/// The emulated host, ready to boot.
pub struct Machine {
    pub qemu: Program,
    pub kernel: PathBuf,
    pub initramfs: Initramfs,
    /// The number of CPUs that run the command.
    pub cpus: u8,
    pub memory: u64,
    pub timeout: Option<Timeout>,
    pub append: Vec<String>,
    pub console: bool,
    /// The link that its ports 2 and 3 carry.
    pub link: Option<Ends>,
}

impl Machine {
    /// Boots the machine, and passes its agent's messages to `sink` up to the exit status.
    pub fn run(&self, sink: &mut dyn Sink) -> Result<()> {
        let _backstop = self.timeout.map(Timeout::backstop);
        let (channel, their_channel) = UnixStream::pair()?;
        let (mut log, their_log) = io::pipe()?;
        let mut qemu = self
            .command()
            .stdin(OwnedFd::from(their_channel))
            .stdout(their_log.try_clone()?)
            .stderr(their_log)
            .spawn()
            .with_context(|| format!("cannot start {}", self.qemu.path.display()))?;

        let mut console = Console::new(self.console);
        let result = thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut log, &mut console));
            let result = self.receive(channel, sink);
            qemu.kill()?;
            qemu.wait()?;
            result
        });
        if result.as_ref().is_err_and(exit::concerns_machine) {
            console.show_tail();
        }
        result
    }

    fn receive(&self, mut channel: UnixStream, sink: &mut dyn Sink) -> Result<()> {
        let start = Instant::now();
        let mut decoder = Decoder::new(sink);
        let mut buffer = vec![0; MAX_PAYLOAD];
        let mut last_beat = start;
        channel.set_read_timeout(Some(HEARTBEAT))?;
        loop {
            let passed = self
                .timeout
                .filter(|timeout| start.elapsed() >= timeout.limit);
            let is_over = |timeout: &Timeout| {
                decoder.exited() || start.elapsed() >= timeout.hard_stop(decoder.file_bytes())
            };
            if let Some(timeout) = passed.filter(is_over) {
                bail!(TimedOut(timeout.limit));
            }
            if decoder.exited() {
                return Ok(());
            }
            if last_beat.elapsed() >= HEARTBEAT {
                // A machine that is not listening does without.
                let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
                let _ = send(&channel, &[passed.is_some().into()], flags);
                last_beat = Instant::now();
            }
            use io::ErrorKind::{ConnectionReset, Interrupted, WouldBlock};
            match channel
                .read(&mut buffer)
                .map_err(|error| (error.kind(), error))
            {
                // A QEMU that ends with beats unread resets the connection.
                Ok(0) | Err((ConnectionReset, _)) => {
                    bail!("the emulated host stopped before the command finished")
                }
                Ok(len) => decoder.feed(&buffer[..len])?,
                Err((Interrupted | WouldBlock, _)) => {}
                Err((_, error)) => return Err(error).context("cannot read from QEMU"),
            }
        }
    }

    /// QEMU's standard input is to be the agent's channel, and its standard output the console.
    fn command(&self) -> Command {
        let mut append = vec![format!("tsc_early_khz={}", tsc_khz())];
        // When any CPU restores its FPU, QEMU 10.0 rewrites a word of CPU 0's state without a lock.
        // That word also says whether nested paging is on, so CPU 0 may run a guest only if alone.
        let spare = self.cpus > 1;
        append.extend(spare.then(|| "isolcpus=0".into()));
        append.extend_from_slice(&self.append);

        let mut command = qemu_command(&self.qemu);
        command
            .args(["-nodefaults", "-no-user-config", "-no-reboot"])
            .args(["-display", "none", "-machine", "pc,smm=off"])
            // Told of fast strings, Linux and libc copy with REP MOVSB, which QEMU runs byte by byte.
            .args([
                "-accel",
                "tcg",
                "-cpu",
                "max,la57=off,erms=off,fsrm=off,fsrs=off",
            ])
            .args(["-smp", &(self.cpus + u8::from(spare)).to_string()])
            .args(["-m", &format!("{}M", self.memory / MIB)])
            .args(["-chardev", "file,id=console,path=/dev/stdout,append=on"])
            .args(["-serial", "chardev:console"])
            .args(["-chardev", "socket,id=agent,fd=0"])
            .args([
                "-device",
                &format!("virtio-serial-pci,max_ports=4,{PORT_IO_ONLY}"),
            ])
            .args(["-device", "virtserialport,chardev=agent,nr=1"])
            .args(["-append", &kernel_args::build(true, self.console, &append)])
            .arg("-kernel")
            .arg(&self.kernel)
            .arg("-initrd")
            .arg(self.initramfs.path());

        if let Some(link) = &self.link {
            let null = PathBuf::from("/dev/null");
            for (port, from, to) in [(2, &link.replies, &link.calls), (3, &link.bell, &null)] {
                let (from, to) = (from.display(), to.display());
                let chardev = format!("file,id=port{port},path={to},input-path={from},append=on");
                let device = format!("virtserialport,chardev=port{port},nr={port}");
                command.args(["-chardev", &chardev, "-device", &device]);
            }
        }

        signals::shield(&mut command);
        let parent = getpid();
        let die_with_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            match getppid() {
                Some(pid) if pid == parent => Ok(()),
                _ => Err(io::ErrorKind::Interrupted.into()),
            }
        };
        // SAFETY: The closure makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_parent) };
        command
    }
}

/// A command that runs `qemu` with the firmware that was fetched beside it.
pub fn qemu_command(qemu: &Program) -> Command {
    let mut command = qemu.command();
    if let Some(root) = &qemu.root {
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            command.arg("-L").arg(root.join(firmware));
        }
    }
    command
}

/// Measures the TSC's rate. QEMU passes this machine's TSC through, and the kernel's own
/// calibration fails or errs when the emulator loses the CPU.
fn tsc_khz() -> u128 {
    // SAFETY: Every x86-64 CPU has RDTSC.
    let tsc = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of several readings of both clocks, the quickest was not interrupted.
    let reading = || {
        let tries = (0..16).map(|_| (tsc(), Instant::now(), tsc()));
        let best = tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before));
        best.expect("there are tries")
    };
    let (first, start, _) = reading();
    thread::sleep(Duration::from_millis(10));
    let (last, end, _) = reading();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}
