// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Parses the samples of a ring buffer or a `perf.data` file (perf_event_open(2), "MMAP layout").
//!
//! Every function takes any bytes, and neither panics nor allocates.

use perf_event_open_sys::bindings::*;

use super::data_source;
use crate::sample::{Branch, BranchKind, BranchStack, Registers, Ring, Sample};
use crate::sys::record::{Cursor, Record};

/// Each general register's bit in a mask of sampled registers, in encoding order.
const GENERAL: [u32; 16] = [0, 2, 3, 1, 7, 6, 4, 5, 16, 17, 18, 19, 20, 21, 22, 23];
/// The mask that samples the general registers, the flags and the instruction pointer.
pub(crate) const GENERAL_REGISTERS: u64 = 0xff_03ff;

/// A sample as the host reports it. Nothing in it has been checked.
#[derive(Clone, Debug, Default)]
pub(crate) struct HostSample<'a> {
    /// Whether a guest was running when the interrupt came. The fields may still be the host's.
    pub(crate) in_guest: bool,
    pub(crate) time: u64,
    /// The instruction pointer among the sampled registers.
    pub(crate) register_ip: Option<u64>,
    /// Whether the data source names a load or a store.
    pub(crate) names_op: bool,
    pub(crate) raw: &'a [u8],
    pub(crate) sample: Sample,
}

/// The parts of an event's attributes that shape its samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(super) sample_type: u64,
    pub(super) read_format: u64,
    pub(super) branch_sample_type: u64,
    pub(super) regs_user: u64,
    pub(super) regs_intr: u64,
}

fn count(mask: u64, bits: u32) -> u64 {
    (mask & u64::from(bits)).count_ones().into()
}

impl Layout {
    pub(crate) fn of(attr: &perf_event_attr) -> Self {
        Self {
            sample_type: attr.sample_type,
            read_format: attr.read_format,
            branch_sample_type: attr.branch_sample_type,
            regs_user: attr.sample_regs_user,
            regs_intr: attr.sample_regs_intr,
        }
    }

    /// Whether samples have any of `fields`.
    pub(super) fn has(&self, fields: u32) -> bool {
        count(self.sample_type, fields) != 0
    }

    /// The place, in words, of the ID that tells which event a sample is of.
    pub(super) fn id_position(&self) -> Option<u64> {
        let before = PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_ADDR;
        (self.has(PERF_SAMPLE_IDENTIFIER).then_some(0))
            .or_else(|| (self.has(PERF_SAMPLE_ID)).then(|| count(self.sample_type, before)))
    }

    /// The sample in `record`. `None` if it is another kind of record, or too short.
    pub(crate) fn parse<'a>(&self, record: Record<'a>) -> Option<HostSample<'a>> {
        if record.header.kind != PERF_RECORD_SAMPLE {
            return None;
        }
        let mut body = Cursor(record.body);
        body.u64_if(self.has(PERF_SAMPLE_IDENTIFIER))?;
        let ip = body.u64_if(self.has(PERF_SAMPLE_IP))?;
        body.u64_if(self.has(PERF_SAMPLE_TID))?;
        let time = body.u64_if(self.has(PERF_SAMPLE_TIME))?;
        let address = body.u64_if(self.has(PERF_SAMPLE_ADDR))?;
        let unused = PERF_SAMPLE_ID | PERF_SAMPLE_STREAM_ID | PERF_SAMPLE_CPU | PERF_SAMPLE_PERIOD;
        body.words(count(self.sample_type, unused))?;
        if self.has(PERF_SAMPLE_READ) {
            self.skip_counts(&mut body)?;
        }
        let frames = body.u64_if(self.has(PERF_SAMPLE_CALLCHAIN))?;
        body.words(frames)?;
        let mut raw: &[u8] = &[];
        if self.has(PERF_SAMPLE_RAW) {
            let len = body.u32()?;
            raw = body.bytes(len.into())?;
        }
        let mut branches = None;
        if self.has(PERF_SAMPLE_BRANCH_STACK) {
            // A call stack is no run of consecutive branches.
            let calls = count(self.branch_sample_type, PERF_SAMPLE_BRANCH_CALL_STACK) != 0;
            branches = Some(self.branches(&mut body)?).filter(|_| !calls);
        }
        SampledRegisters::parse(&mut body, self.has(PERF_SAMPLE_REGS_USER), self.regs_user)?;
        let stack = body.u64_if(self.has(PERF_SAMPLE_STACK_USER))?;
        body.bytes(stack)?;
        body.u64_if(stack != 0)?;
        let weight = body.u64_if(self.has(PERF_SAMPLE_WEIGHT | PERF_SAMPLE_WEIGHT_STRUCT))?;
        let source = body.u64_if(self.has(PERF_SAMPLE_DATA_SRC))?;
        body.u64_if(self.has(PERF_SAMPLE_TRANSACTION))?;
        let registers =
            SampledRegisters::parse(&mut body, self.has(PERF_SAMPLE_REGS_INTR), self.regs_intr)?;

        let latencies = match self.has(PERF_SAMPLE_WEIGHT_STRUCT) {
            true => [weight as u32, (weight >> 32) as u16 as u32],
            false => [u32::try_from(weight).unwrap_or(u32::MAX), 0],
        };
        let misc = u32::from(record.header.misc);
        let mode = misc & PERF_RECORD_MISC_CPUMODE_MASK;
        Some(HostSample {
            in_guest: matches!(
                mode,
                PERF_RECORD_MISC_GUEST_KERNEL | PERF_RECORD_MISC_GUEST_USER
            ),
            time,
            register_ip: registers.get(PERF_REG_X86_IP),
            names_op: data_source::op(source).is_some(),
            raw,
            sample: Sample {
                ring: match mode {
                    PERF_RECORD_MISC_USER | PERF_RECORD_MISC_GUEST_USER => Ring::User,
                    _ => Ring::Kernel,
                },
                ip,
                exact: misc & PERF_RECORD_MISC_EXACT_IP != 0,
                registers: registers.general(),
                xmm: registers.xmm(),
                memory: data_source::access(source, address, latencies),
                branches,
                ..Sample::default()
            },
        })
    }

    fn skip_counts(&self, body: &mut Cursor) -> Option<()> {
        let times = PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING;
        let each = 1 + count(self.read_format, PERF_FORMAT_ID | PERF_FORMAT_LOST);
        let events = match count(self.read_format, PERF_FORMAT_GROUP) {
            0 => 1,
            _ => body.u64()?,
        };
        body.words(count(self.read_format, times))?;
        body.words(events.checked_mul(each)?).map(drop)
    }

    fn branches(&self, body: &mut Cursor) -> Option<BranchStack> {
        let len = body.u64()?;
        body.words(count(self.branch_sample_type, PERF_SAMPLE_BRANCH_HW_INDEX))?;
        let entries = body.words(len.checked_mul(3)?)?.as_chunks::<3>().0;
        body.words(len * count(self.branch_sample_type, PERF_SAMPLE_BRANCH_COUNTERS))?;
        let entries = entries.iter().map(|entry| entry.map(u64::from_le_bytes));
        Some(entries.filter_map(branch).collect())
    }
}

/// The ring that runs the code at `address`, where the upper half is the kernel's.
pub(crate) fn ring_of(address: u64) -> Ring {
    match address >> 63 {
        0 => Ring::User,
        _ => Ring::Kernel,
    }
}

/// A `perf_branch_entry`, unless it is empty or never retired.
fn branch([from, to, flags]: [u64; 3]) -> Option<Branch> {
    let field = |shift: u32, bits: u32| (flags >> shift & ((1 << bits) - 1)) as u32;
    let (mispredicted, predicted) = (field(0, 1) != 0, field(1, 1) != 0);
    let kind = match field(20, 4) {
        PERF_BR_COND => Some(BranchKind::Conditional),
        PERF_BR_UNCOND => Some(BranchKind::DirectJump),
        PERF_BR_IND => Some(BranchKind::IndirectJump),
        PERF_BR_CALL => Some(BranchKind::DirectCall),
        PERF_BR_IND_CALL => Some(BranchKind::IndirectCall),
        PERF_BR_RET => Some(BranchKind::Return),
        PERF_BR_SYSCALL | PERF_BR_SYSRET | PERF_BR_ERET | PERF_BR_IRQ => Some(BranchKind::Far),
        _ => None,
    };
    (from | to != 0 && field(24, 2) != PERF_BR_SPEC_WRONG_PATH).then(|| Branch {
        from,
        to,
        ring: ring_of(to),
        kind,
        mispredicted: (mispredicted || predicted).then_some(mispredicted),
        in_transaction: field(2, 1) != 0,
        aborted: field(3, 1) != 0,
        cycles: Some(field(4, 16) as u16).filter(|cycles| *cycles != 0),
        counts: None,
    })
}

/// One word for each bit of a mask.
struct SampledRegisters<'a> {
    mask: u64,
    words: &'a [[u8; 8]],
}

impl<'a> SampledRegisters<'a> {
    fn parse(body: &mut Cursor<'a>, present: bool, mask: u64) -> Option<Self> {
        let abi = body.u64_if(present)?;
        let mask = if abi == 0 { 0 } else { mask };
        let words = body.words(mask.count_ones().into())?;
        Some(Self { mask, words })
    }

    fn get(&self, bit: u32) -> Option<u64> {
        let place = (self.mask & ((1 << bit) - 1)).count_ones() as usize;
        let word = self.words.get(place).filter(|_| self.mask >> bit & 1 != 0);
        word.copied().map(u64::from_le_bytes)
    }

    fn general(&self) -> Option<Registers> {
        let mut general = [0; 16];
        for (register, bit) in general.iter_mut().zip(GENERAL) {
            *register = self.get(bit)?;
        }
        let rflags = self.get(PERF_REG_X86_FLAGS)?;
        Some(Registers { general, rflags })
    }

    fn xmm(&self) -> Option<[u128; 16]> {
        let mut xmm = [0; 16];
        for (register, bit) in xmm.iter_mut().zip((PERF_REG_X86_XMM0..).step_by(2)) {
            *register = u128::from(self.get(bit + 1)?) << 64 | u128::from(self.get(bit)?);
        }
        Some(xmm)
    }
}
