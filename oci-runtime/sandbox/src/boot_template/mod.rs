//! Boot templates: kernels that have booted as far as guest-init, and have never seen a container.
//! A container's VM starts as a copy-on-write clone of one. docs/templates.md describes them.

mod key;
mod make;
mod store;
mod working_set;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use runxc_error::{Context, Error, Result, warn_of};
use runxc_monitor::{Source, TIME_LIMIT, VmSpec};
use runxc_spec::{Annotations, Limits, Settings, VmResources};
use runxc_sys::privileges;
use runxc_vmm::Snapshot;

use self::key::Key;
use self::store::Store;
use self::working_set::WorkingSetFile;
use crate::sandbox::Sandbox;

/// How long a start waits for another's template, whose maker may be frozen, before it boots cold.
const PATIENCE: Duration = Duration::from_secs(20);

/// The calling user's boot templates.
pub struct BootTemplates {
    store: Store,
    settings: Settings,
}

/// The template that a VM has started from.
pub struct BootTemplate {
    store: Store,
    path: PathBuf,
    /// If it has yet to be written.
    working_set: Option<WorkingSetFile>,
}

/// What [`BootTemplates::list`] says of one.
#[non_exhaustive]
pub struct TemplateInfo {
    pub path: PathBuf,
    pub bytes: u64,
    pub last_used: SystemTime,
    /// `None` if its file cannot be read.
    pub vm: Option<TemplateVm>,
    /// Why the next start would make it again.
    pub problem: Option<String>,
}

#[non_exhaustive]
pub struct TemplateVm {
    pub kernel: String,
    pub mode: String,
    pub vcpus: u8,
    /// For containers, in bytes.
    pub memory: u64,
}

impl BootTemplates {
    pub fn new(settings: &Settings) -> Self {
        let chosen = settings
            .template_dir()
            .filter(|_| privileges::is_host_root());
        let usual = || runxc_sys::runtime_dir().join("runxc-templates");
        Self {
            store: Store(chosen.map_or_else(usual, Path::to_owned)),
            settings: settings.clone(),
        }
    }

    /// A clone of the template for these resources, which is made if it is missing. Failing that,
    /// a VM that boots.
    pub fn vm(&self, resources: VmResources) -> Result<(VmSpec, Option<BootTemplate>)> {
        let failure = match self.find_or_make(&resources) {
            Ok((file, path)) => {
                let list = WorkingSetFile::of(&file, &path).context(self.cannot("examine"))?;
                let (known, store) = (list.read(), self.store.clone());
                let template = BootTemplate {
                    working_set: known.is_none().then_some(list),
                    store,
                    path,
                };
                let mut vm = VmSpec::new(resources, Source::BootTemplate(file))?;
                vm.working_set = known.unwrap_or_default();
                return Ok((vm, Some(template)));
            }
            Err(failure) => failure,
        };
        // If this fails too, it has the better message.
        let source = Source::boot(&resources, &self.settings)?;
        let vm = VmSpec::new(resources, source)?;
        let level = match failure {
            Error::Refused { .. } => log::Level::Debug,
            _ => log::Level::Warn,
        };
        let cause = failure.to_string();
        log::log!(
            level,
            "the VM boots cold: {}",
            cause.lines().next().unwrap_or_default()
        );
        Ok((vm, None))
    }

    /// Makes the template for containers with these limits and annotations, unless it is there.
    pub fn warm(
        &self,
        memory: Option<u64>,
        cpus: Option<u64>,
        annotations: &BTreeMap<String, String>,
    ) -> Result<PathBuf> {
        let options = Annotations::parse(annotations, &self.settings)?;
        let limits = Limits::of_size(memory, cpus);
        let resources = VmResources::for_any_user(&limits, &options, &self.settings)?;
        Ok(self.find_or_make(&resources)?.1)
    }

    /// The template that a VM of these resources would start from, if it is there.
    pub(crate) fn existing(&self, resources: &VmResources) -> Option<Snapshot> {
        let name = Key::new(resources, &self.settings)
            .and_then(|key| key.name())
            .ok()?;
        self.store.prepare().ok()?;
        open(&self.store.path(&name)).ok().map(|(image, _)| image)
    }

    /// The most recently used come first.
    pub fn list(&self) -> Result<Vec<TemplateInfo>> {
        let describe = |entry: store::Entry| {
            let opened = open(&entry.path);
            let key = opened.as_ref().ok().map(|(_, key)| key);
            TemplateInfo {
                vm: key.map(|Key { shape, .. }| TemplateVm {
                    kernel: shape.boot.kernel.clone(),
                    mode: shape.boot.mode.clone(),
                    vcpus: shape.vcpus,
                    memory: shape.memory,
                }),
                problem: opened
                    .and_then(|(_, key)| key.check())
                    .err()
                    .map(|error| error.to_string()),
                path: entry.path,
                bytes: entry.bytes,
                last_used: entry.last_used,
            }
        };
        let entries = self.store.entries().context(self.cannot("list"))?;
        Ok(entries.into_iter().map(describe).collect())
    }

    /// Containers that run on it are not disturbed.
    pub fn remove(&self, template: &TemplateInfo) -> Result<()> {
        remove(&template.path)
    }

    /// [`Error::Refused`] is for a user or a VM that is never to have one.
    fn find_or_make(&self, resources: &VmResources) -> Result<(File, PathBuf)> {
        let key = Key::new(resources, &self.settings)?;
        match self.store.prepare() {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem
                ) =>
            {
                let reason = format!("this user cannot write to {}", self.store.0.display());
                return Err(Error::refused("a template", reason));
            }
            prepared => prepared.context(self.cannot("use"))?,
        }
        let path = self.store.path(&key.name()?);
        if let Ok(file) = take(&path, &key) {
            return Ok((file, path));
        }
        let turn = self
            .store
            .take_turn(&path, PATIENCE)
            .context(self.cannot("lock"))?;
        let _turn = turn
            .ok_or_else(|| Error::Failed("another process is slow to make the template".into()))?;
        match take(&path, &key) {
            Ok(file) => return Ok((file, path)),
            Err(error) if error.os_code() == Some(libc::ENOENT) => {}
            Err(error) => {
                log::warn!("the template {} is made again: {error}", path.display());
                remove(&path)?;
            }
        }
        self.make(&path, &key, resources).map(|file| (file, path))
    }

    fn make(&self, path: &Path, key: &Key, resources: &VmResources) -> Result<File> {
        let (limit, needed) = (self.settings.template_limit(), largest_size(resources));
        if needed > limit {
            let reason = format!(
                "it may take {} MiB, which is over template_limit",
                needed >> 20
            );
            return Err(Error::refused("a template for this VM", reason));
        }
        // As much again stays free, because other programs need /run too.
        let free = self.store.free_bytes().context(self.cannot("examine"))?;
        if free < 2 * needed {
            let (dir, free, wanted) = (self.store.0.display(), free >> 20, (2 * needed) >> 20);
            return Err(Error::Failed(format!(
                "{dir} has {free} MiB free, and a template is made only with {wanted} MiB"
            )));
        }
        let draft = self.store.draft().context(self.cannot("write to"))?;
        make::boot_into(&draft, key.to_vec()?, resources, &self.settings)?;
        self.store
            .publish(&draft, path)
            .context(self.cannot("write to"))?;
        log::debug!("made the template {}", path.display());
        let file = take(path, key);
        self.store.evict(limit).context(self.cannot("clear"))?;
        file
    }

    fn cannot(&self, verb: &str) -> String {
        format!(
            "cannot {verb} the directory of templates, {}",
            self.store.0.display()
        )
    }
}

impl BootTemplate {
    /// Waits for its clone to run, and gives that its own random state and the time.
    pub fn renew(&self, clone: &Sandbox) -> Result<()> {
        // The template may be to blame, and then no later start should fail for it.
        let renewed = clone.connect(TIME_LIMIT)?.renew();
        renewed.inspect_err(|_| warn_of(remove(&self.path)))
    }

    /// Notes the pages that a clone has written, unless another has. Call it once the container is
    /// set up, and before any of its code has run.
    pub fn learn_from(&self, clone: &Sandbox) -> Result<()> {
        let Some(file) = &self.working_set else {
            return Ok(());
        };
        let runs = clone.connect(TIME_LIMIT)?.working_set()?;
        let written = file.write(&self.store, runs);
        written.context("cannot note the template's working set")
    }
}

/// The kernel and guest-init, and the kernel's tables, which grow with the VM.
fn largest_size(vm: &VmResources) -> u64 {
    (32 << 20) + vm.ram / 512 + (u64::from(vm.largest().vcpus) << 18)
}

/// Does not count as a use.
fn open(path: &Path) -> Result<(Snapshot, Key)> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NOATIME)
        .open(path);
    let image = Snapshot::open_image(file.context("cannot open it")?)?;
    if !store::is_as_published(image.file()).context("cannot examine it")? {
        return Err(Error::Failed("it has been written to".into()));
    }
    Key::parse(image.label()).map(|key| (image, key))
}

/// Opens a template for a start, if it is sound.
fn take(path: &Path, wanted: &Key) -> Result<File> {
    let (image, key) = open(path)?;
    key.check_against(wanted)?;
    store::note_use(image.file()).context("cannot note its use")?;
    image.file().try_clone().context("cannot copy a descriptor")
}

fn remove(path: &Path) -> Result<()> {
    store::remove(path).context(format_args!("cannot remove {}", path.display()))
}
