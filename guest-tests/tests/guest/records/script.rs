// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Records for the scripted host, whose `rings.rs` defines their form.

use vm_pmu_guest_tests::ScriptedHost;

/// A record's `misc`, where the interrupt landed in ring 3 of a guest, or of the host.
pub const GUEST: u64 = 1 << 14 | 5;
pub const HOST: u64 = 1 << 14 | 2;

/// Addresses of the host's own. Nothing in a guest's recording may share their upper bytes.
pub const HOST_KERNEL: u64 = 0xffff_eeee_1234_5000;
pub const HOST_USER: u64 = 0x5555_dead_b000;

/// The load of the probe's guest, its data, and its branches.
pub const PROBE_LOAD: u64 = 0x9000;
pub const PROBE_DATA: u64 = 0xa000;
pub const PROBE_LOOP: [[u64; 2]; 2] = [[0x900c, 0x9000], [0x9007, 0x900a]];

/// IBS's capabilities before Zen 4, and from then on.
pub const OLDER: u64 = 0x3ff;
pub const ZEN4: u64 = 0xbff;
/// OP_DATA3 of a load with a valid linear and physical address.
pub const LOAD: u64 = 3 << 17 | 1;

/// `perf_mem_data_src` of a load that hit the L1 cache, and of one from remote memory.
pub const L1_HIT: u64 = 0x102_6810_0142;
pub const REMOTE_RAM: u64 = 0x13a_6810_0042;

fn list(words: impl IntoIterator<Item = u64>) -> String {
    let words = Vec::from_iter(words.into_iter().map(|word| format!("{word:x}")));
    words.join(":")
}

/// An operation that took 300 cycles. The interrupt lands elsewhere, as it does on a real host.
pub fn ibs(misc: u64, caps: u64, ip: u64, address: u64, [data2, data3]: [u64; 2]) -> String {
    let raw = list([0, ip, 300 << 16, data2, data3, address, HOST_USER, 0]);
    format!("misc={misc:x},ip={:x},caps={caps:x},raw={raw}", ip + 3)
}

/// A load that took 200 cycles, with R8 to R15 at `planted` plus their numbers.
pub fn pebs(misc: u64, ip: u64, address: u64, source: u64, planted: u64) -> String {
    let mut regs = Vec::from_iter((0..24).map(|bit| planted + bit - 8));
    (regs[1], regs[8]) = (address, ip);
    format!(
        "misc={misc:x},ip={:x},addr={address:x},weight=c8,source={source:x},regs={}",
        ip + 3,
        list(regs)
    )
}

pub fn lbr(misc: u64, ip: u64) -> String {
    format!("misc={:x},ip={ip:x}", misc & 7)
}

/// Adds a stack to `record`. Each entry takes 7 cycles, and `mispredicted` says which are.
pub fn with_branches(
    record: String,
    stack: &[[u64; 2]],
    mispredicted: fn(usize) -> bool,
) -> String {
    let entry = |(age, &[from, to]): (usize, &[u64; 2])| {
        [from, to, 7 << 4 | if mispredicted(age) { 1 } else { 2 }]
    };
    let entries = stack.iter().enumerate().flat_map(entry);
    format!("{record},branches={}", list(entries))
}

/// A line for the probe.
pub fn proof(sampler: &str, record: String) -> String {
    format!("{sampler} {record},times=10\n")
}

pub fn right_ibs() -> String {
    proof("ibs", ibs(GUEST, ZEN4, PROBE_LOAD, PROBE_DATA, [0, LOAD]))
}

pub const PROBE_PLANTED: u64 = 0x5eed << 48;

pub fn right_pebs() -> String {
    let record = pebs(GUEST, PROBE_LOAD, PROBE_DATA, L1_HIT, PROBE_PLANTED);
    proof(
        "pebs",
        with_branches(record, &PROBE_LOOP.repeat(4), |_| false),
    )
}

pub fn right_lbr() -> String {
    let record = lbr(GUEST, PROBE_LOAD);
    proof(
        "lbr",
        with_branches(record, &PROBE_LOOP.repeat(4), |_| false),
    )
}

/// Adds `records` to a host whose sysfs names every sampler.
pub fn host(mut host: ScriptedHost, records: &str) -> ScriptedHost {
    let setup = format!(
        "mkdir /sys/bus/event_source/devices/cpu/events
         (cd /sys/bus/event_source/devices/cpu/events
          echo event=0xcd,umask=0x1,ldlat=3 >mem-loads
          echo event=0x03,umask=0x82 >mem-loads-aux)
         export SCRIPTED_RECORDS='{records}'"
    );
    host.pmus.push(("ibs_op", 11));
    host.setup = setup.leak();
    host
}
