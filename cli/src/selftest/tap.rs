// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Results in the Test Anything Protocol, and as JUnit XML.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use quick_xml::Writer;
use quick_xml::events::{BytesDecl, Event};
use serde::{Deserialize, Serialize};

/// How a case ended, and what it saw or why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Pass(String),
    Skip(String),
    Fail(String),
}

impl Verdict {
    /// A test line, and for a case that ran, a comment.
    pub fn to_tap(&self, number: usize, name: &str) -> String {
        let line = |text: &str| text.replace(char::is_control, " ");
        match self {
            Self::Pass(seen) => format!("ok {number} - {name}\n# {}\n", line(seen)),
            Self::Skip(why) => format!("ok {number} - {name} # SKIP {}\n", line(why)),
            Self::Fail(why) => format!("not ok {number} - {name}\n# {}\n", line(why)),
        }
    }
}

/// The results of a run, which may have been cut short.
#[derive(Debug, Default)]
pub struct Results {
    planned: Option<usize>,
    cases: Vec<(String, Verdict)>,
}

impl Results {
    /// Reads what [`Verdict::to_tap`] wrote.
    pub fn parse(tap: &str) -> Self {
        let mut results = Self::default();
        let mut lines = tap.lines().peekable();
        while let Some(line) = lines.next() {
            if let Some(number) = line.strip_prefix("1..") {
                results.planned = number.parse().ok();
            }
            let Some((status, name)) = line.split_once(" - ") else {
                continue;
            };
            let comment = lines.peek().and_then(|next| next.strip_prefix("# "));
            let comment = comment.unwrap_or_default().to_owned();
            let (name, verdict) = match name.split_once(" # SKIP ") {
                _ if status.starts_with("not ok ") => (name, Verdict::Fail(comment)),
                _ if !status.starts_with("ok ") => continue,
                Some((name, why)) => (name, Verdict::Skip(why.into())),
                None => (name, Verdict::Pass(comment)),
            };
            results.cases.push((name.into(), verdict));
        }
        results
    }

    /// Fails unless every planned case has a result.
    pub fn check_complete(&self) -> Result<()> {
        let planned = self.planned.context("the guest ran no case")?;
        let ended = self.cases.len();
        ensure!(ended == planned, "only {ended} of {planned} cases ended");
        Ok(())
    }

    /// Records that the run itself failed.
    pub fn abort(&mut self, why: String) {
        self.cases.push(("machine".into(), Verdict::Fail(why)));
    }

    /// The numbers of cases that passed, were skipped and failed.
    pub fn totals(&self) -> [usize; 3] {
        let mut totals = [0; 3];
        for (_, verdict) in &self.cases {
            totals[match verdict {
                Verdict::Pass(_) => 0,
                Verdict::Skip(_) => 1,
                Verdict::Fail(_) => 2,
            }] += 1;
        }
        totals
    }

    pub fn write_junit(&self, out: impl Write) -> io::Result<()> {
        let [_, skipped, failures] = self.totals().map(|total| total.to_string());
        let mut xml = Writer::new_with_indent(out, ' ', 2);
        xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
        let suite = xml.create_element("testsuite").with_attributes([
            ("name", "vm-pmu selftest"),
            ("tests", &self.cases.len().to_string()),
            ("failures", &failures),
            ("skipped", &skipped),
        ]);
        suite.write_inner_content(|xml| {
            let mut cases = self.cases.iter();
            cases.try_for_each(|(name, verdict)| write_case(xml, name, verdict))
        })?;
        writeln!(xml.into_inner())
    }
}

fn write_case(xml: &mut Writer<impl Write>, name: &str, verdict: &Verdict) -> io::Result<()> {
    let case = xml.create_element("testcase");
    let case = case.with_attributes([("classname", "selftest"), ("name", name)]);
    let (tag, message) = match verdict {
        Verdict::Pass(_) => return case.write_empty().map(drop),
        Verdict::Skip(why) => ("skipped", why.as_str()),
        Verdict::Fail(why) => ("failure", why.as_str()),
    };
    case.write_inner_content(|xml| {
        let element = xml.create_element(tag).with_attribute(("message", message));
        element.write_empty().map(drop)
    })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tap() -> String {
        let cases = [
            Verdict::Pass("1 - 2".into()).to_tap(1, "a"),
            Verdict::Skip("absent".into()).to_tap(2, "b"),
            Verdict::Fail("1 < \"2\"\nok 9 - z".into()).to_tap(3, "c"),
        ];
        format!("TAP version 13\n1..3\n{}", cases.concat())
    }

    #[test]
    fn results_become_junit() {
        let results = Results::parse(&tap());
        results.check_complete().unwrap();
        let mut xml = Vec::new();
        results.write_junit(&mut xml).unwrap();
        let expected = r#"<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="vm-pmu selftest" tests="3" failures="1" skipped="1">
  <testcase classname="selftest" name="a"/>
  <testcase classname="selftest" name="b">
    <skipped message="absent"/>
  </testcase>
  <testcase classname="selftest" name="c">
    <failure message="1 &lt; &quot;2&quot; ok 9 - z"/>
  </testcase>
</testsuite>
"#;
        assert_eq!(String::from_utf8(xml).unwrap(), expected);
    }

    #[test]
    fn a_run_that_is_cut_short_is_not_complete() {
        let tap = tap();
        for end in [0, tap.find("not ok").unwrap()] {
            assert!(Results::parse(&tap[..end]).check_complete().is_err());
        }
    }
}
