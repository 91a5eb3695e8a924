// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Explains a refusal that a tool in the guest reports, but that never reaches the PMU.

const RR_NEEDS: &str = "rr takes a processor that it knows and exact counts: use --model icx \
    --counters exact";

/// What perf or rr prints, and the answer.
const HINTS: [(&[&str], &str); 5] = [
    (
        // Linux has found no load-latency register.
        &["mem-loads", "No such device or address"],
        "the guest refuses mem-loads, as nothing here measures cache levels; for data addresses, use \
        perf record -d -e L1-dcache-loads:P; --force-mem-loads lets perf mem run, with false levels",
    ),
    (
        &["doesn't support branch stack sampling"],
        "the guest refuses branch stacks of this kind; --call-graph lbr takes --counters exact and an \
        Intel --model, such as the default",
    ),
    (
        &["Unable to find event on a PMU"],
        "event names depend on --model: spr has near_taken and mem_inst_retired; without a PMU on the \
        host, events of branches, loads and stores also take --counters exact",
    ),
    (&["compute_cpu_microarch", "CPU type"], RR_NEEDS),
    (&["branch events, expected at least"], RR_NEEDS),
];
/// More than the signs of one refusal are ever apart.
const WINDOW: usize = 512;

/// Watches a guest's standard error.
#[derive(Default)]
pub struct Hints {
    recent: Vec<u8>,
    given: [bool; HINTS.len()],
}

impl Hints {
    /// The hint that is due after `output`. Each comes once, and after a whole line.
    pub fn after(&mut self, output: &[u8]) -> Option<&'static str> {
        self.recent.extend(output);
        let text = String::from_utf8_lossy(&self.recent);
        let is_due = |index: &usize| {
            !self.given[*index]
                && text.ends_with('\n')
                && HINTS[*index].0.iter().all(|sign| text.contains(sign))
        };
        let due = (0..HINTS.len()).find(is_due);
        self.recent
            .drain(..self.recent.len().saturating_sub(WINDOW));
        self.given[due?] = true;
        Some(HINTS[due?].1)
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
