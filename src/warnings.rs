// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Log lines that a guest cannot repeat.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The most subjects that one warning names, as a guest can make up thousands of events.
const MOST_SUBJECTS: usize = 32;

/// For each place in the code that has warned, the subjects that it has named.
type Given = BTreeMap<&'static Location<'static>, Vec<u64>>;

/// The warnings of one VM. Each is logged once, whichever clone gives it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Warnings(Arc<Mutex<Given>>);

impl Warnings {
    /// Logs `message` the first time that the calling line gives one.
    #[track_caller]
    pub(crate) fn once(&self, message: impl Display) {
        self.once_for(0, message);
    }

    /// The same, but once for each `subject`.
    #[track_caller]
    pub(crate) fn once_for(&self, subject: u64, message: impl Display) {
        let mut given = self.lock();
        let subjects = given.entry(Location::caller()).or_default();
        if subjects.len() > MOST_SUBJECTS || subjects.contains(&subject) {
            return;
        }
        subjects.push(subject);
        let full = subjects.len() > MOST_SUBJECTS;
        drop(given);
        match full {
            false => log::warn!("{message}"),
            true => log::warn!("{message}; further warnings of this kind are left out"),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Given> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The number of lines that were logged.
    #[cfg(test)]
    pub(crate) fn count(&self) -> usize {
        self.lock().values().map(Vec::len).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_vm_gets_each_warning_once_and_a_bounded_number_of_subjects() {
        let (first, second) = (Warnings::default(), Warnings::default());
        for warnings in [&first, &first.clone(), &second] {
            warnings.once("one line");
        }
        assert_eq!((first.count(), second.count()), (1, 1));
        (0..1000).for_each(|subject| second.once_for(subject, "many lines"));
        assert_eq!(second.count(), 2 + MOST_SUBJECTS);
    }
}
