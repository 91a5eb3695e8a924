// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The rows for the translator, from programs of Debian's in a Linux guest.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, fs};

use vm_pmu_guest_tests::{ALL_EXITS, Measurement, Plan, Suite, python_library, scratch, shell};

use crate::ROUNDS;
use crate::table::Table;

/// Each program's name and command. `$I` is the folder of the inputs.
const LONG: [(&str, &str); 6] = [
    ("gzip", "/usr/bin/gzip -nc $I/text $I/text"),
    ("xz", "/usr/bin/xz -c $I/short"),
    ("perl", r"/usr/bin/perl -ne '$n{$_}++ for /\w+/g' $I/medium"),
    ("Python", "/usr/bin/python3 -S -m tokenize $I/source.py"),
    (
        "cc1",
        "$CC1 -quiet -O1 -fkeep-inline-functions -fpreprocessed $I/perl.i -o /dev/null",
    ),
    ("countdown", "countdown 500000000"),
];
const ALSO_SAMPLED: [(&str, &str); 3] = [LONG[0], LONG[2], LONG[5]];
const SHORT: [(&str, &str); 2] = [
    ("pass", "/usr/bin/python3 -S -c pass"),
    ("sort", "/usr/bin/sort -o sorted $I/text $I/text"),
];
const NODE: (&str, &str) = ("node", "/usr/bin/node $I/sieve.js");
const COMPAT: (&str, &str) = ("compat", "calls_32");

/// Takes the inputs' folder and Python's library, whose sources are the text.
const MAKE_INPUTS: &str = r#"
    cd "$1"
    cat "$2"/*.py >text
    head -c 750000 text >short
    head -c 3000000 text >medium
    cat "$2"/_pydecimal.py "$2"/ast.py >source.py
    printf '#include <%s.h>\n' EXTERN perl | gcc -E $(perl -MExtUtils::Embed -e ccopts) -xc - >perl.i
    ln -s "$(gcc -print-prog-name=cc1)" cc1
"#;

const SIEVE: &str = "
    const sieve = new Uint8Array(1 << 16);
    for (let round = 0; round < 500; round++) {
        sieve.fill(0);
        for (let n = 2; n < sieve.length; n++)
            if (!sieve[n])
                for (let multiple = 2 * n; multiple < sieve.length; multiple += n) sieve[multiple] = 1;
    }";

const PLAIN: &str = "measure plain";
const COUNTED: &str = "perf stat -o /dev/null -e instructions:u measure counted";
const SAMPLED: &str = "perf record -qBN --no-bpf-event -o /tmp/perf.data \
    -e instructions:upp -b -c 10000019 measure sampled";
const CACHEGRIND: &str = "measure cachegrind /usr/bin/valgrind.bin -q --tool=cachegrind \
    --cache-sim=no --cachegrind-out-file=/dev/null";

/// The rounds in which Cachegrind takes its turns too. They are so slow that fewer may be asked for.
fn cachegrind_rounds() -> usize {
    let parse = |text: String| {
        text.parse()
            .expect("VM_PMU_CACHEGRIND_ROUNDS is not a number")
    };
    env::var("VM_PMU_CACHEGRIND_ROUNDS")
        .map_or(ROUNDS, parse)
        .min(ROUNDS)
}

fn inputs() -> &'static PathBuf {
    static DIR: OnceLock<PathBuf> = OnceLock::new();
    DIR.get_or_init(|| {
        let dir = scratch("counting-inputs");
        shell(&dir, MAKE_INPUTS, &[&dir, python_library().as_ref()]);
        fs::write(dir.join("sieve.js"), SIEVE).unwrap();
        dir
    })
}

static GUEST: Suite = Suite::new("cost-counting", |plan| {
    let (inputs, cc1) = (inputs(), fs::read_link(inputs().join("cc1")).unwrap());
    let programs = [
        "gzip",
        "xz",
        "perl",
        "python3",
        "sort",
        "node",
        "valgrind.bin",
    ];
    let folders = [
        inputs.clone(),
        python_library().into(),
        "/usr/libexec/valgrind".into(),
    ];
    let copies = (programs
        .map(|name| format!("/usr/bin/{name}").into())
        .into_iter())
    .chain(folders)
    .chain([cc1.clone()]);
    let [inputs, cc1] =
        [inputs, &cc1].map(|path| shell_words::quote(path.to_str().unwrap()).into_owned());
    let mut plan: Plan = plan
        .options(["--counters", "exact", "--memory", "2G"])
        .options(copies.flat_map(|path: PathBuf| ["--copy".into(), path]))
        .workloads(["measure", "countdown", "calls_32"])
        .timeouts(3000, 30_000);
    for round in 0..ROUNDS {
        for program @ (name, command) in LONG.into_iter().chain(SHORT).chain([NODE, COMPAT]) {
            let mut ways = vec![PLAIN, COUNTED];
            ways.extend(ALSO_SAMPLED.contains(&program).then_some(SAMPLED));
            let compared = ![NODE, COMPAT].contains(&program) && round < cachegrind_rounds();
            ways.extend(compared.then_some(CACHEGRIND));
            let runs = String::from_iter(ways.iter().map(|way| format!("{way} {command}\n")));
            let script = format!(
                "I={inputs} CC1={cc1}\nexport PYTHONHASHSEED=0 PERL_HASH_SEED=0\n{runs}rm -f sorted"
            );
            plan = plan.case(format!("{name}-{round}"), script);
        }
    }
    plan
});

/// One round of one program.
struct Runs(Vec<Measurement>);

impl Runs {
    fn get(&self, label: &str) -> &Measurement {
        self.0.iter().find(|run| run.label() == label).unwrap()
    }

    fn ratio(&self, label: &str, base: &str) -> f64 {
        self.get(label).seconds() / self.get(base).seconds()
    }

    fn instructions(&self) -> f64 {
        (self.get("counted")).total(&["instructions_in_copies", "instructions_traced"])
    }
}

fn runs((name, _): (&str, &str)) -> impl Iterator<Item = Runs> {
    let output = move |round| GUEST.passed(&format!("{name}-{round}")).stdout_text();
    (0..ROUNDS).map(move |round| Runs(Measurement::parse(&output(round))))
}

/// A figure for each round of `program`.
fn cell(program: (&str, &str), figure: fn(&Runs) -> f64) -> Vec<f64> {
    runs(program).map(|runs| figure(&runs)).collect()
}

pub fn report(table: &mut Table) {
    let slowdown: fn(&Runs) -> f64 = |runs| runs.ratio("counted", "plain");
    let mut row = |measure, figure| {
        table.row_of(
            &LONG.map(|(name, _)| name),
            measure,
            &LONG.map(|program| cell(program, figure)),
        );
    };
    row("Instructions, billions", |runs| runs.instructions() / 1e9);
    row("Not counted, seconds", |runs| runs.get("plain").seconds());
    row("Counted, against that", slowdown);
    row("Exits for that, thousands", |runs| {
        runs.get("counted").total(ALL_EXITS) / 1e3
    });
    if cachegrind_rounds() > 0 {
        let lead = |program| {
            let compared = runs(program).take(cachegrind_rounds());
            Vec::from_iter(compared.map(|runs| runs.ratio("cachegrind", "counted")))
        };
        table.row_of(
            &LONG.map(|(name, _)| name),
            "Cachegrind, against counted",
            &LONG.map(lead),
        );
        table.row(
            "Cachegrind, against counted: `python3 -S -c pass`",
            &[lead(SHORT[0])],
        );
        table.row("The same for `sort`", &[lead(SHORT[1])]);
    }
    for program @ (name, _) in ALSO_SAMPLED {
        let cost = cell(program, |runs| runs.ratio("sampled", "counted"));
        table.row(
            &format!("Sampled with branches, against counted: {name}"),
            &[cost],
        );
    }
    let slowdowns = LONG.map(|program| cell(program, slowdown));
    let mean = |round: usize| {
        slowdowns
            .iter()
            .map(|cell| cell[round])
            .product::<f64>()
            .powf(1.0 / LONG.len() as f64)
    };
    table.row(
        "Counted, against not counted: the geometric mean of those six",
        &[(0..ROUNDS).map(mean).collect()],
    );
    for (measure, program) in [
        ("`python3 -S -c pass`", SHORT[0]),
        ("`sort`", SHORT[1]),
        ("Node's sieve", NODE),
    ] {
        table.row(
            &format!("The same for {measure}"),
            &[cell(program, slowdown)],
        );
    }
    let rate = |runs: &Runs| runs.instructions() / runs.get("counted").seconds();
    table.row("32-bit code: instructions a second", &[cell(COMPAT, rate)]);
    let exits = |runs: &Runs| runs.get("plain").total(ALL_EXITS);
    table.row(
        "Not counting: exits of `countdown`",
        &[cell(LONG[5], exits)],
    );
}
