// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Parses `perf stat -x ';'`. Event names may hold commas, so the separator is a semicolon.

/// One line of counts.
#[derive(Clone, Debug, PartialEq)]
pub struct Count {
    /// The event, as perf names it.
    pub event: String,
    /// The value as printed: a number, `<not supported>` or `<not counted>`.
    pub value: String,
    /// The percentage of the time for which the event had a counter.
    pub running: f64,
}

/// The counts of one or more runs of `perf stat -x ';'`, in their order.
#[derive(Clone, Debug)]
pub struct Stat(pub Vec<Count>);

impl Stat {
    /// Picks the counts out of perf's output.
    pub fn parse(text: &str) -> Self {
        let count = |line: &str| match line.split(';').collect::<Vec<_>>()[..] {
            [value, _unit, event, _time, running, ..] if !event.is_empty() => Some(Count {
                event: event.to_owned(),
                value: value.to_owned(),
                running: running.parse().ok()?,
            }),
            _ => None,
        };
        Self(text.lines().filter_map(count).collect())
    }

    /// The lines of an event, of which there must be some.
    #[track_caller]
    pub fn lines(&self, event: &str) -> Vec<&Count> {
        let lines: Vec<_> = self.0.iter().filter(|line| line.event == event).collect();
        assert!(!lines.is_empty(), "no {event} in {self:#?}");
        lines
    }

    /// An event's count in each run. It must have been counted.
    #[track_caller]
    pub fn counts(&self, event: &str) -> Vec<u64> {
        let parse = |line: &Count| line.value.parse().unwrap_or_else(|_| panic!("{line:?}"));
        self.lines(event).into_iter().map(parse).collect()
    }

    /// An event's count in the only run.
    #[track_caller]
    pub fn count(&self, event: &str) -> u64 {
        let counts = self.counts(event);
        assert_eq!(counts.len(), 1, "{event} appears more than once");
        counts[0]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_counts_among_other_lines() {
        let stat = Stat::parse(
            "a warning\n\
             10004;;cpu/event=0xc0,umask=0x0/u;591370;49.50;;\n\
             ;;;;;0.5;stalled cycles per insn\n\
             <not supported>;;cache-misses;0;100.00;;\n",
        );
        assert_eq!(stat.0.len(), 2);
        assert_eq!(stat.count("cpu/event=0xc0,umask=0x0/u"), 10_004);
        assert_eq!(stat.0[0].running, 49.5);
        assert_eq!(stat.lines("cache-misses")[0].value, "<not supported>");
    }
}
