// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Profiles for clang, against the counts of an instrumented build.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;

use vm_pmu_guest_tests::{Recording, is_kernel, read_text, workload_source};

use super::{Folder, TRIXIE, documented, number_after};

/// For each function, the executions of each line, by its distance from the function's name.
type Lines = BTreeMap<String, BTreeMap<usize, u64>>;

/// From a sample profile as text, without inlining. A line counts as its hottest part.
fn sampled_lines(profile: &str) -> Lines {
    let (mut lines, mut function) = (Lines::new(), "");
    for line in profile.lines() {
        let (place, rest) = line.split_once(':').unwrap();
        let Some(place) = place.strip_prefix(' ') else {
            function = place;
            continue;
        };
        let offset: usize = place.split('.').next().unwrap().parse().unwrap();
        // Instructions that belong to no line have line 0, and so an offset that has wrapped.
        if offset > usize::from(u16::MAX / 2) {
            continue;
        }
        let count = rest.split_whitespace().next().unwrap().parse().unwrap();
        let hottest = lines
            .entry(function.into())
            .or_default()
            .entry(offset)
            .or_default();
        *hottest = (*hottest).max(count);
    }
    lines
}

/// From a coverage report in lcov's format.
fn counted_lines(report: &str) -> Lines {
    let (mut lines, mut source, mut starts) = (Lines::new(), String::new(), BTreeMap::new());
    for (tag, value) in report.lines().filter_map(|line| line.split_once(':')) {
        match (tag, value.split_once(',')) {
            ("SF", _) => (source, starts) = (read_text(value), BTreeMap::new()),
            ("FN", Some((body, name))) => {
                let (body, name) = (body.parse().unwrap(), name.rsplit(':').next().unwrap());
                let head = Vec::from_iter(source.lines().take(body));
                let start = head.iter().rposition(|line| line.contains(name));
                let length = source.lines().skip(body).position(|line| line == "}");
                if let (Some(start), Some(length)) = (start, length) {
                    starts.insert(start + 1, (name, body + length + 1));
                }
            }
            // The lines of a macro, which lie between functions, also have counts.
            ("DA", Some((number, count))) => {
                let number: usize = number.parse().unwrap();
                if let Some((start, (name, end))) = starts.range(..=number).next_back()
                    && number <= *end
                {
                    let function = lines.entry((*name).into()).or_default();
                    function.insert(number - start, count.parse().unwrap());
                }
            }
            _ => {}
        }
    }
    lines
}

fn as_profile(lines: &Lines) -> String {
    let mut text = String::new();
    for (name, counts) in lines {
        writeln!(text, "{name}:{}:0", counts.values().sum::<u64>()).unwrap();
        for (offset, count) in counts {
            writeln!(text, " {offset}: {count}").unwrap();
        }
    }
    text
}

/// Runs the page's commands on the sources in `folder`. The new program must print the same.
fn optimise(folder: &Folder, input: &str) {
    let [commands] = documented("AutoFDO");
    let output = folder.run("all", &format!("export INPUT={input}\n{commands}"));
    let optimised = folder.shell(&format!("./prog.fast {input}"));
    assert_eq!(output.success().stdout_text(), optimised);
    // clang sets apart only those functions that a profile has shown to be hot.
    let sections = folder.shell(
        "for source in *.c; do
            clang-19 -O1 -g -fprofile-sample-use=prog.prof -S -o - $source | grep -m1 text.hot && break
        done",
    );
    assert_ne!(sections, "");
}

/// The report of `llvm-profdata overlap`, which compares only profiles of one kind. So both
/// become counts of source lines.
fn overlap_with_instrumented_build(folder: &Folder, input: &str) -> String {
    let report = folder.shell(&format!(
        "clang-19 -fprofile-instr-generate -fcoverage-mapping -o counting *.c -lm
        ./counting {input} >/dev/null
        llvm-profdata-19 merge -o counted.data default.profraw
        llvm-cov-19 export -format=lcov -instr-profile counted.data counting"
    ));
    let sampled = sampled_lines(&folder.shell(
        "llvm-profdata-19 merge --sample --text --convert-sample-profile-layout=flat -o - prog.prof",
    ));
    let mut counted = counted_lines(&report);
    // A profile lists each line of its functions that has instructions, if only with zero.
    for (name, lines) in &sampled {
        if let Some(counts) = counted.get_mut(name) {
            counts.retain(|offset, _| lines.contains_key(offset));
        }
    }
    for (name, lines) in [("counted.txt", &counted), ("sampled.txt", &sampled)] {
        fs::write(folder.dir.join(name), as_profile(lines)).unwrap();
    }
    folder.shell("llvm-profdata-19 overlap --sample counted.txt sampled.txt | tee overlap.txt")
}

#[test]
fn clang_takes_the_profile_and_builds_a_working_program() {
    let folder = Folder::new("autofdo");
    folder.add(&workload_source("words"));
    optimise(&folder, "10");
}

const LUA: &str = r#"
local function fib(n) return n < 2 and n or fib(n - 1) + fib(n - 2) end
local state, words, seen, distinct = 1, {}, {}, 0
for i = 1, 30000 do
    state = (state * 1664525 + 1013904223) % 4294967296
    words[i] = string.format("%x", state >> 14):gsub("%d", "o")
end
table.sort(words)
for _, word in ipairs(words) do
    distinct = distinct + (seen[word] and 0 or 1)
    seen[word] = true
end
print(fib(27), distinct, #table.concat(words, " "))
"#;

#[test]
#[ignore = "long"]
fn the_profile_of_lua_agrees_with_an_instrumented_build() {
    let folder = Folder::new("autofdo-lua");
    for file in fs::read_dir(TRIXIE.join("lua/src")).unwrap() {
        folder.add(&file.unwrap().path());
    }
    // The compiler is a program of its own.
    fs::remove_file(folder.dir.join("luac.c")).unwrap();
    fs::write(folder.dir.join("work.lua"), LUA).unwrap();
    optimise(&folder, "work.lua");
    let report = overlap_with_instrumented_build(&folder, "work.lua");
    assert!(
        number_after(&report, "Hot-block overlap: ") > 80.0,
        "{report}"
    );
    assert!(
        number_after(&report, "Whole program profile similarity: ") > 80.0,
        "{report}"
    );
}

#[test]
#[ignore = "long"]
fn the_kernels_recipe_is_led_to_a_command_that_works() {
    let (folder, [command]) = (Folder::new("autofdo-kernel"), documented("The kernel"));
    for source in ["clock", "exact"] {
        let recipe = format!(
            "vm-pmu run --model spr --counters {source} -- \
             perf record -o {source}.data -e br_inst_retired.near_taken:k -a -N -b -c 500009 true"
        );
        let log = folder.run(source, &recipe).stderr_text();
        assert!(log.contains("perf record -e cycles:k -b"), "{log}");
    }

    let prog = "#!/bin/sh\nexec dd if=/dev/zero of=/dev/null bs=1 count=1000000\n";
    fs::write(folder.dir.join("prog"), prog).unwrap();
    folder.shell("chmod +x prog");
    folder.run("cycles", &command).success();
    let stacks = Recording::new(folder.dir.join("perf.data")).branch_stacks();
    let full = stacks.iter().filter(|stack| stack.len() >= 16).count();
    assert!(
        full >= 50 && full > stacks.len() / 2,
        "{full} of {}",
        stacks.len()
    );
    assert!(stacks.iter().flatten().all(|branch| is_kernel(branch.to)));
}
