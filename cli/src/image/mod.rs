// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Builds the initramfs of a guest or of the emulated host.

pub mod kernel_args;
mod memory;
mod needs;
mod sharing;
mod tree;

use std::collections::HashSet;
use std::env;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use walkdir::WalkDir;

pub use self::memory::{MIB, least_memory};
use self::sharing::{PERF, PERF_TIPS};
use self::tree::{Node, Tree};
use crate::assets::{Assets, LIBRARY_FOLDERS, Module, Program, output_of};
use crate::descriptor::path_for_children;
use crate::input::MAX_SIZE;
use crate::protocol::job::{self, Job};

/// Where an image has this executable.
pub const VM_PMU: &str = "/usr/bin/vm-pmu";
/// Where an image has the modules of its own kernel.
pub const MODULES: &str = "/run/vm-pmu/modules";
/// Where an image has BusyBox.
pub const BUSYBOX: &str = "/bin/busybox";
/// Where an image has a perf that needs another C library than this system's, laid out as under `/`.
const PERF_ROOT: &str = "/run/vm-pmu/perf";

/// The files of a machine.
#[derive(Default)]
pub struct Image {
    tree: Tree,
    /// The real paths that [`Self::copy`] has dealt with.
    copied: HashSet<PathBuf>,
}

impl Image {
    /// An image with the agent alone.
    pub fn bare() -> Result<Self> {
        let mut image = Self::default();
        // The host's libraries expect the host's layout.
        for dir in ["/bin", "/sbin", "/lib", "/lib64"] {
            if Path::new(dir).is_symlink() {
                image.mirror_links(Path::new(dir));
            }
        }
        let path = env::current_exe().context("cannot find this executable")?;
        image.add_program(VM_PMU, &Program::installed(path))?;
        image.tree.insert(job::INIT, Node::Link(VM_PMU.into()));
        image.tree.insert("/tmp", Node::Folder);
        Ok(image)
    }

    /// The same, and the list by which this system's loader finds libraries in unusual places.
    pub fn agent() -> Result<Self> {
        let mut image = Self::bare()?;
        if Path::new("/etc/ld.so.cache").exists() {
            image.add_file("/etc/ld.so.cache", "/etc/ld.so.cache");
        }
        Ok(image)
    }

    /// An image with the agent, BusyBox, and the users `root` and `user`.
    pub fn new(assets: &Assets) -> Result<Self> {
        let mut image = Self::agent()?;
        let busybox = assets.busybox()?;
        for applet in output_of(busybox.command().arg("--list"))?.lines() {
            for dir in ["/bin", "/usr/bin"] {
                let link = Node::Link(BUSYBOX.into());
                image.tree.insert(Path::new(dir).join(applet), link);
            }
        }
        image.add_program(BUSYBOX, &busybox)?;

        image.tree.insert("/root", Node::Folder);
        let users = "root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/tmp:/bin/sh\n";
        let groups = format!("root:x:0:\nkvm:x:{}:user\nuser:x:1000:\n", job::KVM_GROUP);
        let hosts = "127.0.0.1 localhost vm-pmu\n";
        for (name, text) in [("passwd", users), ("group", &groups), ("hosts", hosts)] {
            let node = Node::Text(text.into());
            image.tree.insert(Path::new("/etc").join(name), node);
        }
        Ok(image)
    }

    /// Adds perf, and returns the path that `--perf` would take inside the machine.
    pub fn add_perf(&mut self, perf: &Program) -> Result<PathBuf> {
        let root = perf.root.as_deref().unwrap_or(Path::new("/"));
        let loader = perf.own_loader();
        let inside = Path::new(if loader.is_some() { PERF_ROOT } else { "/" });
        let path = inside.join(&PERF[1..]);
        self.add_file(&path, &perf.path);
        self.add_libraries(perf, inside)?;
        if root.join(PERF_TIPS).is_file() {
            for folder in [Path::new("/"), inside] {
                self.add_file(folder.join(PERF_TIPS), root.join(PERF_TIPS));
            }
        }
        if let Some(loader) = loader {
            // A process is named after the file that started it.
            let link = Node::Link(inside.join(loader.strip_prefix(root)?));
            self.tree.insert(inside.join("perf"), link);
            let libraries = LIBRARY_FOLDERS.map(|dir| format!("{PERF_ROOT}/{dir}"));
            let options = format!("--argv0 perf --library-path {}", libraries.join(":"));
            let command = format!("{PERF_ROOT}/perf {options} {PERF_ROOT}{PERF}");
            let script = format!("#!{BUSYBOX} sh\nexec {command} \"$@\"\n");
            self.tree.insert(PERF, Node::Script(script));
        }
        Ok(path)
    }

    /// Leads the command of a `job` that sees the host's files to `perf`.
    pub fn share_perf(&mut self, perf: &Program, job: &mut Job) -> Result<()> {
        let view = job.view.as_ref().context("the guest is isolated")?;
        let path = sharing::add_perf(&mut self.tree, perf, view)?;
        job.env.extend(path.map(|path| ("PATH".into(), path)));
        Ok(())
    }

    /// Puts modules into `folder`, and returns their paths.
    pub fn add_modules(&mut self, folder: &str, modules: Vec<Module>) -> Vec<PathBuf> {
        let add = |Module { name, file }| {
            let path = PathBuf::from(format!("{folder}/{name}.ko"));
            self.add_file(&path, file);
            path
        };
        modules.into_iter().map(add).collect()
    }

    pub fn add_link(&mut self, path: &str, target: &str) {
        self.tree.insert(path, Node::Link(target.into()));
    }

    /// Puts the host's file `source` at `path`.
    pub fn add_file(&mut self, path: impl AsRef<Path>, source: impl Into<PathBuf>) {
        self.tree.insert(path, Node::File(source.into()));
    }

    /// Puts `program` at `path`, and its libraries where it will look for them.
    fn add_program(&mut self, path: &str, program: &Program) -> Result<()> {
        self.add_file(path, &program.path);
        self.add_libraries(program, Path::new("/"))
    }

    /// The libraries that came with the program go below `inside`.
    fn add_libraries(&mut self, program: &Program, inside: &Path) -> Result<()> {
        for library in needs::libraries(program)? {
            let root = program.root.as_ref();
            match root.and_then(|root| library.strip_prefix(root).ok()) {
                Some(installed) => self.add_file(inside.join(installed), &library),
                None => {
                    let real = self.mirror_links(&path::absolute(library)?);
                    self.add_file(&real, &real);
                }
            }
        }
        Ok(())
    }

    /// Puts a file or folder at the path that it has here, with all that its programs need.
    pub fn copy(&mut self, path: &Path) -> Result<()> {
        self.copy_tree(path)
            .with_context(|| format!("cannot copy {}", path.display()))
    }

    fn copy_tree(&mut self, path: &Path) -> Result<()> {
        let metadata = fs::metadata(path)?;
        ensure!(
            metadata.is_file() || metadata.is_dir(),
            "it is neither a file nor a folder"
        );
        let real = self.mirror_links(&path::absolute(path)?);
        let is_mounted = ["/proc", "/sys", "/dev"].map(|dir| real.starts_with(dir));
        ensure!(
            !is_mounted.contains(&true) && real != Path::new("/"),
            "the machine has its own /proc, /sys and /dev"
        );
        if !self.copied.insert(real.clone()) {
            return Ok(());
        }

        let mut size = 0;
        for entry in WalkDir::new(&real) {
            let entry = entry?;
            let (path, kind) = (entry.path(), entry.file_type());
            if kind.is_dir() {
                self.tree.insert(path, Node::Folder);
            } else if kind.is_symlink() {
                self.tree.insert(path, Node::Link(fs::read_link(path)?));
            } else if kind.is_file() {
                size += entry.metadata()?.len();
                ensure!(size <= MAX_SIZE, "it is larger than {}G", MAX_SIZE >> 30);
                self.add_file(path, path);
                match self.add_needs(path) {
                    // A folder may well hold programs that nobody means to run.
                    Err(error) if metadata.is_dir() => log::warn!("{error:#}"),
                    result => result?,
                }
            }
        }
        Ok(())
    }

    fn add_needs(&mut self, file: &Path) -> Result<()> {
        for interpreter in needs::interpreters(file) {
            let in_image = Path::new("/usr/bin").join(&interpreter);
            if self.tree.get(&in_image).is_some() {
                continue;
            }
            let found = which::which(&interpreter)
                .with_context(|| format!("{} needs {}", file.display(), interpreter.display()))?;
            self.copy(&found)?;
            if self.tree.get(&in_image).is_none() {
                self.tree
                    .insert(in_image, Node::Link(path::absolute(found)?));
            }
        }
        self.add_libraries(&Program::installed(file), Path::new("/"))
    }

    /// Adds the host's links and folders on the way to `path`, and returns where they lead.
    fn mirror_links(&mut self, path: &Path) -> PathBuf {
        tree::walk(path, |step| {
            let target = fs::read_link(step).ok();
            match &target {
                Some(target) => self.tree.insert(step, Node::Link(target.clone())),
                None if step.is_dir() => self.tree.insert(step, Node::Folder),
                None => {}
            }
            target
        })
    }

    /// Makes the initramfs. It is uncompressed, since an emulated CPU would be slow to unpack it.
    pub fn pack(&self, job: &Job) -> Result<Initramfs> {
        let too_large = || format!("the files exceed {}G", MAX_SIZE >> 30);
        ensure!(self.tree.file_bytes() <= MAX_SIZE, too_large());
        let file = File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
        let mut out = BufWriter::new(&file);
        self.tree.write(&mut out)?;
        // The job comes last, so that the agent notices if the kernel ran out of room.
        let mut last = Tree::default();
        last.insert(job::JOB_FILE, Node::Text(serde_json::to_string(job)?));
        last.write(&mut out)?;
        cpio::newc::trailer(out)?.flush()?;
        let size = file.metadata()?.len();
        ensure!(size <= MAX_SIZE, too_large());
        Ok(Initramfs { file, size })
    }
}

/// An initramfs in a nameless file, which goes with the process however that ends.
pub struct Initramfs {
    file: File,
    size: u64,
}

impl Initramfs {
    /// A path that this process and its children can open while `self` lives.
    pub fn path(&self) -> PathBuf {
        path_for_children(&self.file)
    }

    pub fn size(&self) -> u64 {
        self.size
    }
}

#[cfg(test)]
mod tests;
