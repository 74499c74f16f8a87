//! Asks this host's podman about what is to move, and has it remove that afterwards.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::command_line::{after_verb, portable, split};
use super::{Description, LABEL, Recipe, VERSION, inspect, podman, text};

#[derive(Default)]
pub struct Source {
    /// Of the container that started the VM.
    pub id: String,
    /// Those that were chosen for it. The others belong to this host's podman.
    pub addresses: Vec<IpAddr>,
    description: Description,
}

/// That of the first host, if it has moved before.
fn first_command(config: &Value) -> Vec<String> {
    let labelled = config["Labels"][LABEL].as_str().map(serde_json::from_str);
    labelled
        .unwrap_or_else(|| serde_json::from_value(config["CreateCommand"].clone()))
        .unwrap_or_default()
}

impl Source {
    pub fn find(name: &str, is_pod: bool) -> Result<Self> {
        let mut source = Self::default();
        source.description.version = VERSION;
        if !is_pod {
            let container = inspect("container", name)?;
            ensure!(
                text(&container["Pod"]).is_empty(),
                "it is in a pod; give --pod and the pod's name"
            );
            source.id = text(&container["Id"]);
            return source.add(&container).map(|()| source);
        }
        let pod = inspect("pod", name)?;
        source.id = text(&pod["InfraContainerID"]);
        ensure!(
            !source.id.is_empty(),
            "a pod without an infra container has a VM for each container"
        );
        let command = first_command(&pod);
        let options = match after_verb(&command)? {
            [options @ .., flag, _] if flag == "--name" || flag == "-n" => options,
            [options @ .., last] if *last == pod["Name"] => options,
            options => options,
        };
        source.description.pod = Some(source.recipe(&pod, &command, options));
        let ids = pod["Containers"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| text(&it["Id"]));
        for id in ids.filter(|id| pod["InfraContainerID"] != **id) {
            source.add(&inspect("container", &id)?)?;
        }
        Ok(source)
    }

    fn recipe(&mut self, about: &Value, command: &[String], options: &[String]) -> Recipe {
        let (mut options, addresses) = portable(options);
        self.addresses.extend(addresses);
        options.push(format!("--label={LABEL}={}", json!(command)));
        Recipe {
            id: text(&about["Id"]),
            name: text(&about["Name"]),
            options,
            rest: Vec::new(),
        }
    }

    fn add(&mut self, container: &Value) -> Result<()> {
        let (config, name) = (&container["Config"], text(&container["Name"]));
        ensure!(
            container["State"]["Running"] == true,
            "container {name} is not running"
        );
        ensure!(
            container["HostConfig"]["IDMappings"].is_null(),
            "container {name} has a user namespace, whose IDs may differ there"
        );
        let (command, program) = (
            first_command(config),
            serde_json::from_value::<Vec<String>>(config["Cmd"].clone()),
        );
        let is_image = |word: &str| {
            container["Rootfs"] == word
                || inspect("image", word).is_ok_and(|it| it["Id"] == container["Image"])
        };
        let parts = after_verb(&command)
            .and_then(|words| split(words, &program.unwrap_or_default(), is_image));
        let (options, rest) =
            parts.with_context(|| format!("cannot tell how to make container {name}"))?;
        let mut recipe = self.recipe(container, &command, options);
        if self.description.pod.is_none() && container["HostConfig"]["UTSMode"] == "private" {
            recipe
                .options
                .push(format!("--hostname={}", text(&config["Hostname"])));
        }
        recipe.rest = rest.into();
        self.description.containers.push(recipe);
        let mounts = container["Mounts"].as_array().into_iter().flatten();
        self.description
            .volumes
            .extend(mounts.map(|mount| text(mount.get("Name").unwrap_or(&mount["Source"]))));
        Ok(())
    }

    pub fn description(&self) -> Value {
        json!(self.description)
    }

    /// Podman does not restart what it has ended itself. Its volumes stay.
    pub fn remove(&self) -> Result<()> {
        let (kind, id) = self
            .description
            .pod
            .as_ref()
            .map_or(("container", &self.id), |pod| ("pod", &pod.id));
        podman([kind, "rm", "--force", "--time=0", id]).map(drop)
    }
}
