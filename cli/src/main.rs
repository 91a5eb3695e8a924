// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `vm-pmu` command: boots a Linux guest whose PMU lives in userspace, and runs a command in it.
//!
//! Each part imports only from those below it:
//!
//! | Part | Its job |
//! |---|---|
//! | `commands` | The subcommands and their options |
//! | `caller` | The caller's files, standard input, terminal and signals, for a guest |
//! | `share` | The server of those files |
//! | `emulated` | The emulated host, seen from outside |
//! | `vmm` | The VMM |
//! | `image` | A machine's initramfs and kernel command line |
//! | `assets` | The kernels and programs that machines are made of |
//! | `agent` | The init process of each machine |
//! | `selftest` | The cases of the guest test image |
//! | `protocol` | What passes between a machine and whoever runs it |
//! | The single files | This process's streams, input files, descriptors, signals, exit status and host |

mod agent;
mod assets;
mod caller;
mod commands;
mod console;
mod descriptor;
mod emulated;
mod exit;
mod host;
mod image;
mod input;
mod output;
mod protocol;
mod selftest;
mod share;
mod signals;
mod vmm;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

use crate::commands::{Cli, dispatch};
use crate::output::{LOG_VARIABLE, Output};

fn main() -> ExitCode {
    if agent::is_init() {
        agent::main();
    }
    env_logger::Builder::from_env(env_logger::Env::new().filter_or(LOG_VARIABLE, "info"))
        // A guest could fill the log through these.
        .filter_module("fuse_backend_rs", log::LevelFilter::Off)
        .filter_module("virtio_queue", log::LevelFilter::Off)
        .format(|out, record| {
            let message = vmm::in_terms_of_options(record.args().to_string());
            writeln!(out, "vm-pmu: {message}")
        })
        .target(env_logger::Target::Pipe(Box::new(Output::Stderr)))
        .init();
    ExitCode::from(dispatch(Cli::parse()).unwrap_or_else(|error| exit::report(&error)))
}
