//! A function's config.json: its bundle's, its image's or a plain one, changed by the keys of the TOML file.

use std::path::Path;

use anyhow::{Context, Result, bail};
use runxc_image::Image;
use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

use crate::config::Function;

const DEFAULT_MEMORY: u64 = 256 << 20;
const CPU_PERIOD: u64 = 100_000;
/// What a server needs to own its files, take a low port and change its user.
const CAPABILITIES: [&str; 7] = [
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_KILL",
    "CAP_NET_BIND_SERVICE",
    "CAP_SETGID",
    "CAP_SETUID",
];

/// Nested engines cannot put an overlay on the private root, which is one.
const ENGINE_STORAGE: [&str; 2] = ["/var/lib/docker", "/var/lib/containers"];

/// Also returns the directory to which its paths are relative.
pub fn describe<'a>(
    name: &str,
    function: &'a Function,
    image: Option<&Image>,
) -> Result<(Value, &'a Path)> {
    for path in function.rootfs.iter().chain(function.volumes.values()) {
        let what = || format!("cannot use {}", path.display());
        path.metadata().with_context(what)?;
    }
    let mut spec = match &function.bundle {
        Some(bundle) => read(&bundle.join("config.json"))?,
        None => plain(name, function, image)?,
    };
    apply(function, &mut spec)?;
    Ok((spec, function.bundle.as_deref().unwrap_or(Path::new("/"))))
}

/// A sandbox has all of its guest, as a privileged container does. The VM is the boundary.
pub fn make_sandbox(spec: &mut Value, scratch: u64) -> Result<()> {
    let all = CapabilitySet::all().iter_names();
    let all = Vec::from_iter(all.map(|(name, _)| format!("CAP_{name}")));
    let process = &mut spec["process"];
    process["capabilities"] = json!({"bounding": all, "effective": all, "permitted": all});
    process["noNewPrivileges"] = false.into();
    // The first process is guest-init's own, and the sandbox ends with it.
    (process["args"], process["oomScoreAdj"]) = (json!(["none"]), json!(-1000));
    let mounts = list(spec, "mounts")?;
    for mount in mounts
        .iter_mut()
        .filter(|it| it["options"] == json!(["ro"]))
    {
        mount["options"] = json!(["rw"]);
    }
    let kernel = |place, kind, options| json!({"destination": place, "type": kind, "source": kind, "options": options});
    let terminals = json!(["newinstance", "ptmxmode=0666", "mode=0620", "gid=5"]);
    mounts.push(kernel("/dev/pts", "devpts", terminals));
    mounts.push(kernel("/dev/mqueue", "mqueue", json!([])));
    let storage = json!([format!("size={scratch}"), "mode=710"]);
    mounts.extend(ENGINE_STORAGE.map(|place| kernel(place, "tmpfs", storage.clone())));
    Ok(())
}

fn read(path: &Path) -> Result<Value> {
    let what = || format!("cannot read {}", path.display());
    serde_json::from_slice(&std::fs::read(path).with_context(what)?).with_context(what)
}

fn plain(name: &str, function: &Function, image: Option<&Image>) -> Result<Value> {
    let mut spec: Value = serde_json::from_str(include_str!("bundle.json"))?;
    spec["hostname"] = name.into();
    spec["root"]["path"] = serde_json::to_value(&function.rootfs)?;
    if let Some(image) = image {
        apply_image(image, function, &mut spec)?;
    }
    let images_user = spec["process"]["user"]["uid"].as_u64();
    if function.uid.map(u64::from).or(images_user).unwrap_or(0) == 0 {
        for set in ["bounding", "effective", "permitted"] {
            spec["process"]["capabilities"][set] = json!(CAPABILITIES);
        }
    }
    Ok(spec)
}

fn apply_image(image: &Image, function: &Function, spec: &mut Value) -> Result<()> {
    spec["root"]["path"] = serde_json::to_value(&image.root)?;
    let (config, process) = (image.config.clone(), &mut spec["process"]);
    let args = [config.entrypoint, config.cmd].into_iter().flatten();
    process["args"] = args.flatten().collect();
    if let Some(cwd) = config.working_dir {
        process["cwd"] = serde_json::to_value(Path::new("/").join(cwd))?;
    }
    if function.uid.is_none()
        && let Some(user) = image.account()?
    {
        process["user"] = json!({"uid": user.uid, "gid": user.gid, "additionalGids": user.groups});
    }
    // The last value of a name counts.
    list(spec, "process.env")?.extend(config.env.into_iter().flatten().map(Value::from));
    Ok(())
}

fn apply(function: &Function, spec: &mut Value) -> Result<()> {
    let memory = function.memory.as_ref().map(|size| size.0);
    let cpus = function.cpus.map(|cpus| u64::from(cpus.get()));
    let quota = |cpus| json!({"quota": cpus * CPU_PERIOD, "period": CPU_PERIOD});
    let null = Value::Null;
    for (path, given, default) in [
        ("process.terminal", json!(false), &null),
        ("process.args", json!(function.command), &null),
        ("process.cwd", json!(function.cwd), &null),
        ("process.user.uid", json!(function.uid), &json!(0)),
        ("process.user.gid", json!(function.gid), &json!(0)),
        ("linux.resources.cpu", json!(cpus.map(quota)), &quota(1)),
        (
            "linux.resources.memory.limit",
            json!(memory),
            &json!(DEFAULT_MEMORY),
        ),
    ] {
        let place = field(spec, path)?;
        if !given.is_null() {
            *place = given;
        } else if place.is_null() {
            *place = default.clone();
        }
    }
    let env = list(spec, "process.env")?;
    let port = ("PORT".to_owned(), function.port().to_string());
    for (key, value) in [(&port.0, &port.1)].into_iter().chain(&function.env) {
        let start = format!("{key}=");
        env.retain(|old| !old.as_str().is_some_and(|old| old.starts_with(&start)));
        env.push(format!("{start}{value}").into());
    }
    for (destination, source) in &function.volumes {
        list(spec, "mounts")?.push(json!({
            "type": "bind",
            "source": serde_json::to_value(source)?,
            "destination": destination,
            "options": ["rbind", "rro"],
        }));
    }
    Ok(())
}

fn field<'a>(spec: &'a mut Value, path: &str) -> Result<&'a mut Value> {
    path.split('.').try_fold(spec, |value, key| match value {
        Value::Object(_) | Value::Null => Ok(&mut value[key]),
        _ => bail!("config.json has no object above {path}"),
    })
}

fn list<'a>(spec: &'a mut Value, path: &str) -> Result<&'a mut Vec<Value>> {
    let place = field(spec, path)?;
    if place.is_null() {
        *place = json!([]);
    }
    let wrong = || format!("{path} in config.json is not a list");
    place.as_array_mut().with_context(wrong)
}

#[test]
fn keys_replace_only_what_they_name() {
    let function: Function = toml::from_str("env = {A = 'new'}\nport = 81").unwrap();
    let mut spec = json!({
        "process": {"args": ["own"], "env": ["A=old", "AB=kept"], "terminal": true},
        "linux": {"resources": {"memory": {"limit": 5}}},
    });
    apply(&function, &mut spec).unwrap();
    let (process, resources) = (&spec["process"], &spec["linux"]["resources"]);
    assert_eq!(process["env"], json!(["AB=kept", "PORT=81", "A=new"]));
    assert_eq!(process["args"], json!(["own"]));
    assert_eq!(process["terminal"], false);
    assert_eq!(resources["memory"]["limit"], 5);
    assert_eq!(resources["cpu"]["quota"], CPU_PERIOD);
    assert!(apply(&function, &mut json!({"process": 1})).is_err());
}
