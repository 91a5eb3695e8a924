// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Loads Linux and enters it in long mode, as "The Linux/x86 Boot Protocol" describes.

use std::ffi::CString;
use std::fs::File;

use anyhow::{Context, Result, ensure};
use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::configurator::linux::LinuxBootConfigurator;
use linux_loader::configurator::{BootConfigurator, BootParams};
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::config::Config;
use super::{acpi, layout};

/// The kernel's limit, with the closing NUL.
const COMMAND_LINE_SIZE: usize = 2048;
const PAGE_SIZE: u64 = 4096;
const E820_RAM: u32 = 1;

/// Flat 64-bit code at selector 0x10 and flat data at 0x18.
const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

const CR0_PE: u64 = 1;
const CR0_PG: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LME: u64 = 1 << 8;
const EFER_LMA: u64 = 1 << 10;
const PTE_PRESENT_WRITABLE: u64 = 0b11;
const PTE_LARGE: u64 = 1 << 7;

/// Puts the kernel and all that it reads at boot into memory. Returns its entry point.
pub fn load(memory: &GuestMemoryMmap, config: &Config, tsc_khz: u32) -> Result<GuestAddress> {
    let high_memory = Some(GuestAddress(layout::LEGACY_HOLE.end));
    let mut kernel = File::open(&config.kernel).context("cannot open the kernel")?;
    let kernel = Elf::load(memory, None, &mut kernel, high_memory)
        .context("the kernel is not an x86-64 vmlinux that fits in memory")?;

    let mut ram = layout::ram(config.memory);
    let mut initramfs = File::open(&config.initramfs).context("cannot open the initramfs")?;
    let size = initramfs.metadata()?.len();
    let start = ram[0].end.saturating_sub(size) & !(PAGE_SIZE - 1);
    ensure!(start >= kernel.kernel_end, "the guest needs more --memory");
    memory.read_exact_volatile_from(GuestAddress(start), &mut initramfs, size as usize)?;

    // The TSC is the guest's only clock, so nothing can calibrate it or check it.
    let args = format!(
        "tsc_early_khz={tsc_khz} tsc=nowatchdog {}",
        config.kernel_args
    );
    let args = CString::new(args)?.into_bytes_with_nul();
    ensure!(
        args.len() <= COMMAND_LINE_SIZE,
        "the kernel's command line exceeds {COMMAND_LINE_SIZE} bytes"
    );
    memory.write_slice(&args, GuestAddress(layout::KERNEL_ARGS))?;
    memory.write_slice(
        &acpi::tables(config.cpus, config.shares),
        GuestAddress(layout::ACPI),
    )?;

    let mut params = boot_params::default();
    params.hdr.boot_flag = 0xaa55;
    params.hdr.header = u32::from_le_bytes(*b"HdrS");
    params.hdr.type_of_loader = 0xff;
    params.hdr.cmd_line_ptr = layout::KERNEL_ARGS as u32;
    params.hdr.ramdisk_image = start.try_into()?;
    params.hdr.ramdisk_size = size.try_into()?;
    params.acpi_rsdp_addr = layout::ACPI;
    ram[0].start = layout::LEGACY_HOLE.end;
    ram.insert(0, 0..layout::LEGACY_HOLE.start);
    params.e820_entries = ram.len() as u8;
    for (index, range) in ram.into_iter().enumerate() {
        params.e820_table[index] = boot_e820_entry {
            addr: range.start,
            size: range.end - range.start,
            r#type: E820_RAM,
        };
    }
    let params = BootParams::new(&params, GuestAddress(layout::BOOT_PARAMS));
    LinuxBootConfigurator::write_bootparams(&params, memory)?;

    memory.write_obj(GDT, GuestAddress(layout::GDT))?;
    map_first_gibibyte(memory)?;
    Ok(kernel.kernel_load)
}

fn map_first_gibibyte(memory: &GuestMemoryMmap) -> Result<()> {
    let [pml4, pdpt, directory] = [0, 1, 2].map(|page| layout::PAGE_TABLES + page * PAGE_SIZE);
    memory.write_obj(pdpt | PTE_PRESENT_WRITABLE, GuestAddress(pml4))?;
    memory.write_obj(directory | PTE_PRESENT_WRITABLE, GuestAddress(pdpt))?;
    for index in 0..512 {
        let entry = index << 21 | PTE_LARGE | PTE_PRESENT_WRITABLE;
        memory.write_obj(entry, GuestAddress(directory + index * 8))?;
    }
    Ok(())
}

/// Points the boot vCPU at the kernel that [`load`] loaded.
pub fn enter(vcpu: &VcpuFd, entry: GuestAddress) -> Result<()> {
    let flat = kvm_segment {
        limit: u32::MAX,
        present: 1,
        s: 1,
        g: 1,
        ..Default::default()
    };
    let data = kvm_segment {
        selector: 0x18,
        type_: 0x3,
        db: 1,
        ..flat
    };
    let mut sregs = vcpu.get_sregs()?;
    sregs.cs = kvm_segment {
        selector: 0x10,
        type_: 0xb,
        l: 1,
        ..flat
    };
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [data; 5];
    sregs.gdt.base = layout::GDT;
    sregs.gdt.limit = size_of_val(&GDT) as u16 - 1;
    sregs.cr0 = CR0_PE | CR0_PG;
    sregs.cr3 = layout::PAGE_TABLES;
    sregs.cr4 = CR4_PAE;
    sregs.efer = EFER_LME | EFER_LMA;
    vcpu.set_sregs(&sregs)?;
    vcpu.set_regs(&kvm_regs {
        rip: entry.0,
        rsp: layout::BOOT_STACK,
        rsi: layout::BOOT_PARAMS,
        rflags: 0x2,
        ..Default::default()
    })?;
    Ok(())
}
