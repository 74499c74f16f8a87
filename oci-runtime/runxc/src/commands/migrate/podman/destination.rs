//! Has this host's podman make the containers that are arriving.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use runxc_lifecycle::{Engine, Error};
use serde::Deserialize;
use serde_json::Value;

use super::{Description, Recipe, VERSION, inspect, podman, text};

pub struct Destination {
    may_overwrite: bool,
    description: Description,
    /// The podman commands that remove what has been made, the last one first.
    undoing: Vec<Vec<String>>,
}

fn failed(error: anyhow::Error) -> Error {
    Error::Failed(format!("{error:#}"))
}

impl Destination {
    pub fn new(may_overwrite: bool) -> Self {
        Self {
            may_overwrite,
            description: Description::default(),
            undoing: Vec::new(),
        }
    }

    fn check(&mut self, description: &Value) -> Result<Vec<PathBuf>> {
        ensure!(
            description["version"] == VERSION,
            "this runxc reads version {VERSION} of podman's description"
        );
        self.description = Description::deserialize(description)?;
        let (mut kept, mut undoing) = (Vec::new(), Vec::new());
        let mut plan_removal =
            |words: &[&str]| undoing.push(words.iter().map(|&word| word.into()).collect());
        for volume in &self.description.volumes {
            match volume.starts_with('/') {
                true => kept.extend(Path::new(volume).canonicalize()),
                false => match inspect("volume", volume) {
                    Ok(found) => kept.extend(Path::new(&text(&found["Mountpoint"])).canonicalize()),
                    Err(_) => plan_removal(&["volume", "rm", "--force", "--", volume]),
                },
            }
        }
        let containers = self
            .description
            .containers
            .iter()
            .map(|it| ("container", it));
        for (kind, Recipe { name, .. }) in self
            .description
            .pod
            .iter()
            .map(|it| ("pod", it))
            .chain(containers)
        {
            let taken = podman([kind, "exists", "--", name]).is_ok()
                && inspect(kind, name)?["Name"] == **name;
            ensure!(!taken, "podman has a {kind} named {name:?} already");
            let volumes = if kind == "pod" {
                "--ignore"
            } else {
                "--volumes"
            };
            plan_removal(&[
                kind, "rm", "--force", "--ignore", "--time=0", volumes, "--", name,
            ]);
        }
        self.undoing = undoing;
        kept.retain(|_| !self.may_overwrite);
        Ok(kept)
    }

    fn make(&self, member: Option<&str>, arrival: &Path) -> Result<()> {
        let Description {
            pod, containers, ..
        } = &self.description;
        let flag = format!("--runtime-flag=arrival={}", arrival.display());
        let run = |words: &[&str], recipe: &Recipe, more: Option<String>| {
            let mut args = Vec::from_iter(
                ["--runtime=runxc", &flag]
                    .iter()
                    .chain(words)
                    .map(|&it| it.to_owned()),
            );
            args.extend(recipe.options.iter().cloned().chain(more));
            args.push(format!("--name={}", recipe.name));
            podman(args.iter().chain(&recipe.rest))
        };
        if let (Some(pod), None) = (pod, member) {
            let id = run(&["pod", "create"], pod, None)?;
            let infra = text(&inspect("pod", &id)?["InfraContainerID"]);
            return podman(["--runtime=runxc", &flag, "start", &infra]).map(drop);
        }
        let recipe = containers
            .iter()
            .find(|it| member.is_none_or(|id| it.id == id));
        let recipe = recipe.context("its VM has a container that is not podman's")?;
        run(
            &["run", "--detach"],
            recipe,
            pod.as_ref().map(|pod| format!("--pod={}", pod.name)),
        )
        .map(drop)
    }
}

impl Engine for Destination {
    fn accept(&mut self, description: &Value) -> Result<Vec<PathBuf>, Error> {
        self.check(description).map_err(failed)
    }

    fn start(&mut self, member: Option<&str>, arrival: &Path) -> Result<(), Error> {
        self.make(member, arrival).map_err(failed)
    }

    fn undo(&mut self) -> Result<(), Error> {
        self.undoing
            .iter()
            .rev()
            .try_for_each(|args| podman(args).map(drop))
            .map_err(failed)
    }
}
