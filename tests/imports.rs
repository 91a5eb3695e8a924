// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checks that no two modules import each other, in the library or in the command.
//!
//! Any path that names another module is an import, and so is a re-export. A folder imports what
//! its files do, so two folders may not import each other either, nor a folder's own file and one
//! within it. Code that exists only in tests is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// A module's path from its crate's root.
type Module = Vec<String>;
/// For each module, those that it imports, with one file that does so.
type Graph = BTreeMap<Module, BTreeMap<Module, Module>>;

fn join(module: &[String], name: &str) -> Module {
    [module, &[name.to_owned()]].concat()
}

fn read_sources(folder: &Path, module: &[String], sources: &mut BTreeMap<Module, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if path.is_dir() {
            read_sources(&path, &join(module, name), sources);
        } else if path.extension().is_some_and(|ending| ending == "rs") {
            let is_root = name == "mod" || module.is_empty() && ["lib", "main"].contains(&name);
            let module = if is_root {
                module.to_vec()
            } else {
                join(module, name)
            };
            *sources.entry(module).or_default() += &fs::read_to_string(&path).unwrap();
        }
    }
}

/// The paths that one file names.
#[derive(Default)]
struct Scan {
    paths: Vec<Vec<String>>,
    test_modules: Vec<String>,
}

fn is_for_tests(attribute: &TokenTree) -> bool {
    let text = attribute.to_string().replace(' ', "");
    let starts = [
        "[cfg(test)",
        "[cfg(all(test,",
        "[cfg(any(test,fuzzing)",
        "[cfg(all(any(test,",
    ];
    starts.iter().any(|start| text.starts_with(start))
}

fn ends_item(token: &TokenTree) -> bool {
    match token {
        TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
        _ => [";", ","].contains(&token.to_string().as_str()),
    }
}

impl Scan {
    /// `prefix` is what precedes the braces, if `stream` is a list in a `use`.
    fn scan(&mut self, stream: TokenStream, prefix: &[String]) {
        let tokens = Vec::from_iter(stream);
        let mut rest = &tokens[..];
        while let [first, tail @ ..] = rest {
            rest = tail;
            match (first, tail) {
                (TokenTree::Punct(_), [attribute, ..]) if is_for_tests(attribute) => {
                    let item;
                    (item, rest) = tail.split_at(tail.iter().position(ends_item).unwrap());
                    if let [.., TokenTree::Ident(keyword), name] = item
                        && keyword == "mod"
                    {
                        self.test_modules.push(name.to_string());
                    }
                    rest = &rest[1..];
                }
                // `pub(super)` imports nothing.
                (TokenTree::Ident(word), [TokenTree::Group(_), ..]) if word == "pub" => {
                    rest = &tail[1..];
                }
                (TokenTree::Ident(word), _) => {
                    rest = self.path(join(prefix, &word.to_string()), tail);
                }
                (TokenTree::Group(group), _) => self.scan(group.stream(), &[]),
                _ => {}
            }
        }
    }

    /// Reads the remainder of the path that starts with `path`, and returns what follows it.
    fn path<'a>(&mut self, mut path: Vec<String>, mut rest: &'a [TokenTree]) -> &'a [TokenTree] {
        while let [TokenTree::Punct(a), TokenTree::Punct(b), next, tail @ ..] = rest
            && [a.as_char(), b.as_char()] == [':', ':']
        {
            if let TokenTree::Group(list) = next {
                self.scan(list.stream(), &path);
                return tail;
            }
            path.push(next.to_string());
            rest = tail;
        }
        if path.len() > 1 {
            self.paths.push(path);
        }
        rest
    }
}

/// The last module that `path` names, as seen from `module`.
fn resolve(module: &Module, path: &[String], sources: &BTreeMap<Module, String>) -> Module {
    let mut target = module.clone();
    for name in path {
        match name.as_str() {
            "crate" => target.clear(),
            "super" => drop(target.pop()),
            "self" => {}
            _ if sources.contains_key(&join(&target, name)) => target.push(name.clone()),
            _ => break,
        }
    }
    target
}

fn graph(sources: &BTreeMap<Module, String>) -> Graph {
    let (mut graph, mut test_modules) = (Graph::new(), Vec::<Module>::new());
    // A parent sorts before its children.
    for (module, text) in sources {
        if test_modules.iter().any(|test| module.starts_with(test)) {
            continue;
        }
        let mut scan = Scan::default();
        scan.scan(text.parse().unwrap(), &[]);
        test_modules.extend(scan.test_modules.iter().map(|name| join(module, name)));
        for path in scan.paths {
            let target = resolve(module, &path, sources);
            if target == *module {
                continue;
            }
            // The import runs between two parts of the deepest folder that holds both ends.
            let shared = module
                .iter()
                .zip(&target)
                .take_while(|(a, b)| a == b)
                .count();
            let part = |end: &Module| match end.get(..=shared) {
                Some(child) => child.to_vec(),
                None => join(end, "self"),
            };
            let imports = graph.entry(part(module)).or_default();
            imports.entry(part(&target)).or_insert(module.clone());
        }
    }
    graph
}

fn reaches(graph: &Graph, from: &Module, to: &Module) -> bool {
    let (mut seen, mut open) = (BTreeSet::new(), vec![from]);
    while let Some(module) = open.pop() {
        let imports = graph.get(module).into_iter().flat_map(BTreeMap::keys);
        open.extend(imports.filter(|next| seen.insert(*next)));
    }
    seen.contains(to)
}

/// One line for each import that is part of a cycle.
fn cycles(sources: &BTreeMap<Module, String>) -> Vec<String> {
    let (graph, mut lines) = (graph(sources), Vec::new());
    for (from, imports) in &graph {
        for (to, file) in imports.iter().filter(|(to, _)| reaches(&graph, to, from)) {
            let [from, to, file] = [from, to, file].map(|module| module.join("::"));
            lines.push(format!("{from} imports {to}, in {file}"));
        }
    }
    lines
}

fn assert_no_cycle(folder: &str) {
    let mut sources = BTreeMap::new();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    read_sources(&folder, &[], &mut sources);
    assert!(graph(&sources).len() > 10, "too few imports were found");
    let cycles = cycles(&sources);
    assert!(
        cycles.is_empty(),
        "these form cycles:\n{}",
        cycles.join("\n")
    );
}

#[test]
fn the_librarys_imports_run_one_way() {
    assert_no_cycle("src");
}

#[test]
fn the_commands_imports_run_one_way() {
    assert_no_cycle("cli/src");
}

#[test]
fn each_kind_of_cycle_is_found() {
    let imports_in_cycles = |texts: [&str; 4]| {
        let modules =
            ["a", "a x", "b", "c"].map(|path| path.split(' ').map(String::from).collect());
        cycles(&modules.into_iter().zip(texts.map(String::from)).collect()).len()
    };
    for (texts, expected) in [
        (
            [
                "use crate::b::B;",
                "",
                "use super::{c::{C}, D};",
                "fn f() { crate::a::f() }",
            ],
            3,
        ),
        (["pub use x::X;", "use super::Y;", "", ""], 2),
        (["", "use crate::b::*;", "use crate::a;", ""], 2),
        (["mod x;", "use super::Y;", "", ""], 0),
        (["use x::X;", "pub(super) struct X; // super::Y", "", ""], 0),
        (
            [
                "use x::X;",
                "#[cfg(test)] mod tests { use crate::a::Y; }",
                "",
                "",
            ],
            0,
        ),
        (
            [
                "#[cfg(test)] mod x; use crate::b::B;",
                "use crate::c::C;",
                "",
                "use crate::a::A;",
            ],
            0,
        ),
    ] {
        assert_eq!(imports_in_cycles(texts), expected, "{texts:?}");
    }
}
