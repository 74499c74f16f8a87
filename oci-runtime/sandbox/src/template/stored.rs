//! A template in a directory, from which a later process can make clones without a boot.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use runxc_error::{Context, Error, Result};
use runxc_monitor::{Kernels, guest_init_path};
use runxc_spec::{Plan, Settings, VmResources, json};
use runxc_vmm::Snapshot;
use serde::{Deserialize, Serialize};

use super::{Template, TemplateOptions};
use crate::helper::TEMPLATE_FILES;
use crate::sandbox::Sandbox;

const VERSION: u32 = 1;
const SNAPSHOT: &str = "snapshot";
const FILES: &str = "files";

/// The snapshot's.
#[derive(Serialize, Deserialize)]
struct Label {
    version: u32,
    resources: VmResources,
}

impl Template {
    /// What shapes a template beside its `config`: the VM as text, and the files and trees that it reads.
    pub fn inputs(config: &[u8], bundle: &Path) -> Result<(String, Vec<PathBuf>)> {
        let settings = Settings::load()?;
        let plan = Plan::new(json::parse(config, "config.json")?, bundle, &settings)?;
        let vm = VmResources::of(&plan, &settings)?;
        let kernel = Kernels::new(&settings)?.find(&vm.boot.kernel)?.folder;
        let mut files = vec![
            kernel.join("vmlinux"),
            guest_init_path()?,
            plan.rootfs.path.clone(),
        ];
        files.extend(plan.volumes().map(|(_, source)| source.into()));
        Ok((format!("{vm:?}"), files))
    }

    /// As [`keep`](Self::keep), and writes the template to an empty directory too.
    pub fn keep_in(&self, booted: Sandbox, dir: &Path) -> Result<()> {
        let (path, mut options) = (dir.join(SNAPSHOT), File::options());
        let options = options.read(true).write(true).create_new(true).mode(0o600);
        let file = (options.open(&path)).context(format_args!("cannot make {}", path.display()))?;
        let label = serde_json::to_vec(&Label {
            version: VERSION,
            resources: self.resources.clone(),
        });
        self.keep_through(booted, &file, label.context("cannot encode a label")?)?;
        file.sync_all().context("cannot write a template")
    }

    /// Adds what the template has written to its root on the host. One with a private root has
    /// written nothing there that a restore needs.
    pub fn keep_files_in(&self, dir: &Path) -> Result<()> {
        copy(&self.files(), &dir.join(FILES))?;
        let synced = File::open(dir).and_then(|dir| Ok(rustix::fs::syncfs(dir)?));
        synced.context("cannot write a template")
    }

    /// A template that is ready for [`spawn`](Self::spawn). `config` and the files that it names must
    /// be those with which it was kept.
    pub fn restore(
        config: &[u8],
        bundle: &Path,
        options: TemplateOptions,
        dir: &Path,
    ) -> Result<Arc<Self>> {
        let path = dir.join(SNAPSHOT);
        let file = File::open(&path).context(format_args!("cannot open {}", path.display()))?;
        // The launcher checks its memory.
        let snapshot = Snapshot::reopen(file)?;
        let label: Label = json::parse(snapshot.label(), "the template's label")?;
        if label.version != VERSION {
            let found = format!("version {} of a template", label.version);
            return Err(Error::refused(
                found,
                format!("this runxc reads version {VERSION}"),
            ));
        }
        let template = Self::launch(config, bundle, options, Some(label.resources))?;
        match template.guest.private_root() {
            Some(_) => fs::create_dir(template.files()).context("cannot restore a template")?,
            None => copy(&dir.join(FILES), &template.files())?,
        }
        template.use_snapshot(snapshot.file())?;
        Ok(template)
    }

    fn files(&self) -> PathBuf {
        format!("/proc/{}/root{TEMPLATE_FILES}", self.family.launcher.pid()).into()
    }
}

/// An overlay's upper layer needs its whiteouts and extended attributes. No VM is writing to it.
fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut cp = Command::new("cp");
    cp.args([
        "--archive",
        "--preserve=xattr",
        "--no-target-directory",
        "--",
    ]);
    let output = cp.args([from, to]).output().context("cannot run cp")?;
    let said = String::from_utf8_lossy(&output.stderr);
    let said = runxc_error::printable(said.lines().next().unwrap_or_default());
    let failure = || Error::Failed(format!("cannot copy a template's files: {said}"));
    output.status.success().then_some(()).ok_or_else(failure)
}
