// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The samples that the host's perf writes, to a ring buffer or to a file.

mod data_source;
#[cfg(feature = "replay")]
pub(crate) mod file;
pub(crate) mod record;
