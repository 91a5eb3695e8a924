// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Explains a refusal that the guest's perf reports, but that never reaches the PMU.

/// What perf prints when Linux has found no load-latency register.
const SIGNS: [&str; 2] = ["mem-loads", "No such device or address"];
/// More than the two signs are ever apart.
const WINDOW: usize = 512;

const HINT: &str = "the guest refuses mem-loads, as nothing here measures cache levels; for data \
    addresses, use perf record -d -e L1-dcache-loads:P; --force-mem-loads lets perf mem run, with \
    false levels";

/// Watches a guest's standard error.
#[derive(Default)]
pub struct Hints {
    recent: Vec<u8>,
    given: bool,
}

impl Hints {
    /// The hint that is due after `output`. It comes once, and after a whole line.
    pub fn after(&mut self, output: &[u8]) -> Option<&'static str> {
        if self.given {
            return None;
        }
        self.recent.extend(output);
        let text = String::from_utf8_lossy(&self.recent);
        self.given = text.ends_with('\n') && SIGNS.iter().all(|sign| text.contains(sign));
        self.recent
            .drain(..self.recent.len().saturating_sub(WINDOW));
        self.given.then_some(HINT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_gets_one_hint_however_it_is_split() {
        let refusal = b"returned with 6 (No such device or address) for event (cpu/mem-loads/P).\n";
        for len in [1, 7, refusal.len()] {
            let mut hints = Hints::default();
            assert_eq!(hints.after(b"cat: No such device or address\n"), None);
            assert_eq!(hints.after(&[b'\n'; WINDOW]), None);
            let pieces = refusal.chunks(len).chain(refusal.chunks(len));
            assert_eq!(pieces.filter_map(|piece| hints.after(piece)).count(), 1);
        }
    }
}
