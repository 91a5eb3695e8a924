// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs a program with the libraries that were unpacked beside it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Where Debian has libraries, below the root.
pub const LIBRARY_FOLDERS: [&str; 2] = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"];
const LOADER: &str = "ld-linux-x86-64.so.2";

/// An executable file.
#[derive(Clone, Debug)]
pub struct Program {
    pub path: PathBuf,
    /// The folder that its packages were unpacked in, if it is not installed.
    pub root: Option<PathBuf>,
}

impl Program {
    /// A program that uses this system's libraries.
    pub fn installed(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self { path, root: None }
    }

    /// Takes `ROOT/usr/bin/NAME` to belong to another system, if `ROOT` has a loader.
    pub fn with_its_system(self) -> Self {
        let root = self.path.ancestors().nth(3).filter(|root| {
            let in_bin = self.path.starts_with(root.join("usr/bin"));
            in_bin && *root != Path::new("/") && loader_in(root).is_some()
        });
        let root = root.map(Path::to_owned).or(self.root);
        Self { root, ..self }
    }

    /// The loader that came with the program. A C library works only with its own.
    pub fn own_loader(&self) -> Option<PathBuf> {
        loader_in(self.root.as_ref()?)
    }

    /// A command that runs the program on this machine.
    pub fn command(&self) -> Command {
        let Some(loader) = self.own_loader() else {
            let mut command = Command::new(&self.path);
            command.envs(self.library_path().map(|dirs| ("LD_LIBRARY_PATH", dirs)));
            return command;
        };
        let mut command = self.loader_command(&loader);
        // perf would put the folder of a whole path first on its children's `PATH`.
        let name = self.path.file_name().unwrap_or_default();
        command.arg("--argv0").arg(name).arg(&self.path);
        command
    }

    /// Runs `loader` so that it finds the program's libraries, and the program's children do not.
    pub fn loader_command(&self, loader: &Path) -> Command {
        let mut command = Command::new(loader);
        if let Some(dirs) = self.library_path() {
            command.arg("--library-path").arg(dirs);
        }
        command
    }

    fn library_path(&self) -> Option<std::ffi::OsString> {
        let root = self.root.as_ref()?;
        // A path with a colon cannot be listed. The loader then names the library that it lacks.
        env::join_paths(LIBRARY_FOLDERS.map(|dir| root.join(dir))).ok()
    }
}

fn loader_in(root: &Path) -> Option<PathBuf> {
    let places = LIBRARY_FOLDERS.map(|dir| root.join(dir).join(LOADER));
    places.into_iter().find(|path| path.is_file())
}

/// Runs `command` and returns what it printed, or an error with its complaint.
pub fn output_of(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot start {name}"))?;
    ensure!(
        output.status.success(),
        "{name} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn another_systems_program_gets_its_loader_and_no_variable() {
        let root = tempfile::tempdir().unwrap();
        let perf = root.path().join("usr/bin/perf");
        let command = || Program::installed(&perf).with_its_system().command();
        assert_eq!(command().get_program(), perf);

        let loader = root.path().join(LIBRARY_FOLDERS[0]).join(LOADER);
        fs::create_dir_all(loader.parent().unwrap()).unwrap();
        fs::write(&loader, "").unwrap();
        assert_eq!(command().get_program(), loader);
        assert_eq!(command().get_args().last().unwrap(), perf);
        assert_eq!(command().get_envs().count(), 0);

        let ours = Program::installed("/usr/bin/perf").with_its_system();
        assert_eq!(ours.root, None);
    }
}
