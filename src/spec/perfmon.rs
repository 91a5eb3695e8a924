// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Intel's own event lists, for tests of our tables.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::event::Selector;
use super::models::Model;

const LISTS: [(Model, &str); 4] = [
    (Model::Icx, "icelakex_core.json"),
    (Model::Spr, "sapphirerapids_core.json"),
    (Model::Gnr, "graniterapids_core.json"),
    (Model::Srf, "sierraforest_core.json"),
];

/// The first of the numbers in a field.
pub(super) fn number(event: &Value, field: &str) -> u64 {
    let text = event[field].as_str().unwrap().split(',').next().unwrap();
    match text.to_lowercase().strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).unwrap(),
        None => text.parse().unwrap(),
    }
}

/// Every event of every list.
pub(super) fn events() -> Vec<(Model, Value, Selector)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data/perfmon");
    let mut all = Vec::new();
    for (model, file) in LISTS {
        let list: Value = serde_json::from_slice(&fs::read(folder.join(file)).unwrap()).unwrap();
        let events = list["Events"].as_array().unwrap();
        assert!(events.len() > 200);
        for event in events {
            let selector = Selector {
                code: number(event, "EventCode") as u16,
                umask: number(event, "UMask") as u8,
                cmask: number(event, "CounterMask") as u8,
                edge: number(event, "EdgeDetect") != 0,
                invert: number(event, "Invert") != 0,
                extra: None,
            };
            all.push((model, event.clone(), selector));
        }
    }
    all
}
