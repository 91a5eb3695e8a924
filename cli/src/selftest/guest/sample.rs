// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The records in an event's ring buffer. See perf_event_open(2).

use perf_event_open_sys::bindings::{
    PERF_RECORD_MISC_CPUMODE_MASK, PERF_RECORD_MISC_EXACT_IP, PERF_RECORD_MISC_USER,
    PERF_RECORD_SAMPLE, PERF_SAMPLE_ADDR, PERF_SAMPLE_BRANCH_COUNTERS, PERF_SAMPLE_BRANCH_STACK,
    PERF_SAMPLE_DATA_SRC, PERF_SAMPLE_IP, PERF_SAMPLE_REGS_INTR, perf_event_attr,
};

/// A sample. What the event did not ask for is zero or empty.
#[derive(Debug, Default)]
pub struct Sample {
    pub user: bool,
    pub exact_ip: bool,
    pub ip: u64,
    pub address: u64,
    /// The youngest first.
    pub branches: Vec<Branch>,
    pub data_source: u64,
    /// In the order of their bits in `sample_regs_intr`.
    pub registers: Vec<u64>,
}

#[derive(Debug, Default)]
pub struct Branch {
    pub from: u64,
    pub to: u64,
    pub mispredicted: bool,
    pub cycles: u16,
    /// One of `PERF_BR_*`.
    pub kind: u64,
    pub counters: u64,
}

/// The samples among the records in `words`.
pub fn parse(attr: &perf_event_attr, mut words: &[u64]) -> Option<Vec<Sample>> {
    let mut samples = Vec::new();
    while let Some(&header) = words.first() {
        let record = words.split_off(..(header >> 48) as usize / 8)?.get(1..)?;
        if header as u32 == PERF_RECORD_SAMPLE {
            samples.push(parse_sample(attr, (header >> 32) as u16, record)?);
        }
    }
    Some(samples)
}

fn parse_sample(attr: &perf_event_attr, misc: u16, words: &[u64]) -> Option<Sample> {
    let mut words = words.iter().copied();
    let has = |field| attr.sample_type & field as u64 != 0;
    let mut next_if = |wanted| if wanted { words.next() } else { Some(0) };
    let misc = u32::from(misc);
    let mut sample = Sample {
        user: misc & PERF_RECORD_MISC_CPUMODE_MASK == PERF_RECORD_MISC_USER,
        exact_ip: misc & PERF_RECORD_MISC_EXACT_IP != 0,
        ip: next_if(has(PERF_SAMPLE_IP))?,
        address: next_if(has(PERF_SAMPLE_ADDR))?,
        ..Sample::default()
    };
    for _ in 0..next_if(has(PERF_SAMPLE_BRANCH_STACK))? {
        let (from, to, flags) = (next_if(true)?, next_if(true)?, next_if(true)?);
        sample.branches.push(Branch {
            from,
            to,
            mispredicted: flags & 1 != 0,
            cycles: (flags >> 4) as u16,
            kind: flags >> 20 & 0xf,
            counters: 0,
        });
    }
    let logged = attr.branch_sample_type & u64::from(PERF_SAMPLE_BRANCH_COUNTERS) != 0;
    for branch in &mut sample.branches {
        branch.counters = next_if(logged)?;
    }
    sample.data_source = next_if(has(PERF_SAMPLE_DATA_SRC))?;
    let abi = next_if(has(PERF_SAMPLE_REGS_INTR))?;
    sample.registers = words.collect();
    let expected = attr.sample_regs_intr.count_ones() * u32::from(abi != 0);
    (sample.registers.len() == expected as usize).then_some(sample)
}
