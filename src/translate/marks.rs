// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The way back from each place in a copy to the program's own state.

use super::tally::{KINDS, Tallies};

/// Why the copy would stop at a place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Reason {
    /// An instruction of the program's has faulted.
    #[default]
    Fault,
    /// The next instruction is not one for a copy.
    Unusual,
    SystemCall,
    /// The next block has no copy yet.
    Missing,
    /// The block's own bytes are not those that were copied.
    Changed,
    /// A budget is spent.
    Spent,
}

/// How the vCPU's state at a place in the copy differs from the program's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Mark {
    /// The program's next instruction.
    pub(super) pc: u64,
    /// Whether that is at the address in RAX instead, as the target of an indirect branch.
    pub(super) in_rax: bool,
    /// The registers whose values are saved in memory, with a bit for each.
    pub(super) borrowed: u8,
    /// The events that the budgets lack, or hold too early. A block counts all of them at once.
    pub(super) owed: [i8; KINDS.len()],
    pub(super) reason: Reason,
    /// The flags are those of a count, until the next instruction overwrites them.
    pub(super) flags_lost: bool,
    /// The number of a branch that has been taken and is not in the log, or zero.
    pub(super) unlogged: u32,
}

/// The difference between one mark and the next.
#[derive(Clone, Copy, Debug)]
pub(super) enum Change {
    /// To a mark that has only an address, at this distance from the last.
    Begun(i32),
    /// An instruction of this length and with these events.
    Retired(u8, Tallies),
    InRax(bool),
    Borrowed(u8),
    /// The number of a total, and what is added to its debt.
    Owed(u8, i8),
    Reason(Reason),
    Unlogged(u32),
    FlagsLost,
}

const REASONS: [Reason; 6] = {
    use Reason::{Changed, Fault, Missing, Spent, SystemCall, Unusual};
    [Fault, Unusual, SystemCall, Missing, Changed, Spent]
};

impl Change {
    /// Appends a byte that has its kind and a small value, and then what else it has.
    #[inline]
    fn encode(self, out: &mut Vec<u8>) {
        let mut put = |kind: u8, small: u8, rest: &[u8]| {
            out.push(kind << 4 | small);
            out.extend_from_slice(rest);
        };
        match self {
            Self::Begun(distance) => put(1, 0, &distance.to_le_bytes()),
            Self::Retired(len, events) => put(2, len, &events.0.to_le_bytes()),
            Self::InRax(in_rax) => put(3, in_rax.into(), &[]),
            Self::Borrowed(registers) => put(4, 0, &[registers]),
            Self::Owed(number, count) => put(5, number, &count.to_le_bytes()),
            Self::Reason(reason) => put(6, reason as u8, &[]),
            Self::Unlogged(number) => put(7, 0, &number.to_le_bytes()),
            Self::FlagsLost => put(3, 2, &[]),
        }
    }

    fn decode(first: u8, rest: &mut &[u8]) -> Option<Self> {
        fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
            bytes.split_off(..N)?.try_into().ok()
        }
        let small = first & 15;
        Some(match first >> 4 {
            0 => Self::Retired(small, Tallies::INSTRUCTIONS),
            1 => Self::Begun(i32::from_le_bytes(take(rest)?)),
            2 => Self::Retired(small, Tallies(u16::from_le_bytes(take(rest)?))),
            3 if small == 2 => Self::FlagsLost,
            3 => Self::InRax(small != 0),
            4 => Self::Borrowed(u8::from_le_bytes(take(rest)?)),
            5 => Self::Owed(small, i8::from_le_bytes(take(rest)?)),
            6 => Self::Reason(REASONS[usize::from(small)]),
            _ => Self::Unlogged(u32::from_le_bytes(take(rest)?)),
        })
    }
}

impl Mark {
    fn of(pc: u64) -> Self {
        Self {
            pc,
            ..Self::default()
        }
    }

    #[inline]
    fn apply(&mut self, change: Change) {
        match change {
            Change::Begun(distance) => {
                *self = Self::of(self.pc.wrapping_add_signed(distance.into()))
            }
            Change::Retired(len, events) => {
                (self.pc, self.flags_lost) = (self.pc.wrapping_add(len.into()), false);
                events.iter().for_each(|number| self.owed[number] += 1);
            }
            Change::FlagsLost => self.flags_lost = true,
            Change::InRax(in_rax) => self.in_rax = in_rax,
            Change::Borrowed(registers) => self.borrowed = registers,
            Change::Owed(number, count) => self.owed[usize::from(number)] += count,
            Change::Reason(reason) => self.reason = reason,
            Change::Unlogged(number) => self.unlogged = number,
        }
    }
}

/// About the bytes of changes that a search reads.
const ANCHOR_SPACING: usize = 96;
/// A byte with this bit adds its other bits to the offset.
const ADVANCE: u8 = 0x80;

/// A place whose mark has only an address, and from which the changes can be read.
struct Anchor {
    offset: u32,
    /// The index of the first byte after it.
    first: u32,
    pc: u64,
}

/// The marks of a page of the copy, which are added in the order of their offsets.
///
/// Whole marks would take several times the room of the code, so only their changes are kept. The
/// commonest, an instruction that was copied as it is, takes one byte: its length.
#[derive(Default)]
pub(super) struct Marks {
    anchors: Vec<Anchor>,
    changes: Vec<u8>,
    /// The last mark, and its offset.
    pub(super) last: Mark,
    offset: u32,
}

/// How far some marks went.
pub(super) struct Checkpoint {
    anchors: usize,
    changes: usize,
    last: Mark,
    offset: u32,
}

impl Marks {
    /// Adds a mark that has only an address.
    pub(super) fn begin(&mut self, offset: u32, pc: u64) {
        let first = self.changes.len();
        let is_near = (self.anchors.last())
            .is_some_and(|last| first - (last.first as usize) < ANCHOR_SPACING);
        match i32::try_from(pc.wrapping_sub(self.last.pc).cast_signed()) {
            Ok(distance) if is_near => self.change(offset, Change::Begun(distance)),
            _ => {
                let first = first as u32;
                self.anchors.push(Anchor { offset, first, pc });
                (self.last, self.offset) = (Mark::of(pc), offset);
            }
        }
    }

    #[inline]
    pub(super) fn change(&mut self, offset: u32, change: Change) {
        let mut distance = offset - std::mem::replace(&mut self.offset, offset);
        self.last.apply(change);
        if let Change::Retired(len, Tallies::INSTRUCTIONS) = change
            && distance == u32::from(len)
        {
            return self.changes.push(len);
        }
        while distance > 0 {
            let part = distance.min((!ADVANCE).into());
            self.changes.push(ADVANCE | part as u8);
            distance -= part;
        }
        change.encode(&mut self.changes);
    }

    pub(super) fn at(&self, wanted: u32) -> Option<Mark> {
        let after = self
            .anchors
            .partition_point(|anchor| anchor.offset <= wanted);
        let anchor = self.anchors[..after].last()?;
        let end = (self.anchors.get(after)).map_or(self.changes.len(), |next| next.first as usize);
        let (mut mark, mut offset) = (Mark::of(anchor.pc), anchor.offset);
        let mut bytes = &self.changes[anchor.first as usize..end];
        while let Some(&first) = bytes.split_off_first() {
            if !(16..ADVANCE).contains(&first) {
                offset += u32::from(first & !ADVANCE);
            }
            if offset > wanted {
                break;
            } else if first < ADVANCE {
                mark.apply(Change::decode(first, &mut bytes)?);
            }
        }
        Some(mark)
    }

    pub(super) fn take_back(&mut self, to: Checkpoint) {
        self.anchors.truncate(to.anchors);
        self.changes.truncate(to.changes);
        (self.last, self.offset) = (to.last, to.offset);
    }

    pub(super) fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            anchors: self.anchors.len(),
            changes: self.changes.len(),
            last: self.last,
            offset: self.offset,
        }
    }

    /// The bytes that they take.
    pub(super) fn size(&self) -> usize {
        size_of::<Anchor>() * self.anchors.capacity() + self.changes.capacity()
    }
}
