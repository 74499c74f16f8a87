//! `template list`, `prune` and `warm`.

use anyhow::Result;
use clap::Subcommand;
use runxc_lifecycle::{BootTemplates, Settings, TemplateInfo, TemplateVm, parse_size};
use serde_json::{Value, json};

use super::{Format, print, print_table};

#[derive(Subcommand)]
pub enum Template {
    /// List this user's templates, the most recently used first
    List {
        #[arg(short, long, value_enum, default_value = "table")]
        format: Format,
    },
    /// Remove the templates that are stale or damaged
    Prune {
        /// Remove the others too
        #[arg(short, long)]
        all: bool,
    },
    /// Make a template before the first container needs it
    Warm {
        /// The containers' memory limit, such as 512m
        #[arg(short, long, value_name = "SIZE", value_parser = size)]
        memory: Option<u64>,
        /// Their CPU limit
        #[arg(long, value_name = "NUMBER", value_parser = cpus)]
        cpus: Option<u64>,
        /// One of their `io.runxc.*` annotations
        #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
        annotation: Vec<(String, String)>,
    },
}

impl Template {
    pub fn run(self) -> Result<()> {
        let templates = BootTemplates::new(&Settings::load()?);
        match self {
            Self::List {
                format: Format::Json,
            } => print(Value::from_iter(templates.list()?.iter().map(describe))),
            Self::List {
                format: Format::Table,
            } => print_table(
                [
                    "KERNEL",
                    "MODE",
                    "VCPUS",
                    "MEMORY",
                    "SIZE",
                    "LAST USED",
                    "STATUS",
                ],
                templates.list()?.iter().map(row),
            ),
            Self::Prune { all } => {
                let mut doomed = templates.list()?;
                doomed.retain(|template| all || template.problem.is_some());
                doomed.iter().try_for_each(|template| {
                    templates.remove(template)?;
                    print(template.path.display())
                })
            }
            Self::Warm {
                memory,
                cpus,
                annotation,
            } => {
                let annotations = annotation.into_iter().collect();
                print(templates.warm(memory, cpus, &annotations)?.display())
            }
        }
    }
}

fn describe(template: &TemplateInfo) -> Value {
    let vm = template.vm.as_ref();
    json!({
        "path": template.path.to_string_lossy(),
        "kernel": vm.map(|vm| &vm.kernel),
        "mode": vm.map(|vm| &vm.mode),
        "vcpus": vm.map(|vm| vm.vcpus),
        "memory": vm.map(|vm| vm.memory),
        "size": template.bytes,
        "lastUsed": last_use(template),
        "status": if template.problem.is_none() { "ready" } else { "unusable" },
        "problem": template.problem,
    })
}

fn row(template: &TemplateInfo) -> [String; 7] {
    let mib = |bytes: u64| format!("{} MiB", bytes.div_ceil(1 << 20));
    let of_vm =
        |cell: &dyn Fn(&TemplateVm) -> String| template.vm.as_ref().map_or("-".into(), cell);
    [
        of_vm(&|vm| vm.kernel.clone()),
        of_vm(&|vm| vm.mode.clone()),
        of_vm(&|vm| vm.vcpus.to_string()),
        of_vm(&|vm| mib(vm.memory)),
        mib(template.bytes),
        last_use(template),
        (template.problem.as_ref()).map_or("ready".into(), |why| format!("unusable: {why}")),
    ]
}

fn last_use(template: &TemplateInfo) -> String {
    humantime::format_rfc3339_seconds(template.last_used).to_string()
}

fn size(text: &str) -> Result<u64, &'static str> {
    parse_size(text)
        .filter(|&bytes| bytes > 0)
        .ok_or("it is not a size such as 512m")
}

/// Rounded up, as for a container's vCPUs.
fn cpus(text: &str) -> Result<u64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| *number > 0.0);
    number
        .map(|number| number.ceil() as u64)
        .ok_or("it is not a number above 0")
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("it has no `=`")?;
    Ok((key.into(), value.into()))
}
