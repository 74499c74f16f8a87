//! A function's config.json: its bundle's or a plain one, changed by the keys of the TOML file.

use std::path::Path;

use anyhow::{Context, Result, bail};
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

/// Returns the text, and the directory to which its paths are relative.
pub fn describe<'a>(name: &str, function: &'a Function) -> Result<(Vec<u8>, &'a Path)> {
    for path in function.rootfs.iter().chain(function.volumes.values()) {
        let what = || format!("cannot use {}", path.display());
        path.metadata().with_context(what)?;
    }
    let mut spec = match &function.bundle {
        Some(bundle) => read(&bundle.join("config.json"))?,
        None => plain(name, function)?,
    };
    apply(function, &mut spec)?;
    let dir = function.bundle.as_deref().unwrap_or(Path::new("/"));
    Ok((serde_json::to_vec(&spec)?, dir))
}

fn read(path: &Path) -> Result<Value> {
    let what = || format!("cannot read {}", path.display());
    serde_json::from_slice(&std::fs::read(path).with_context(what)?).with_context(what)
}

fn plain(name: &str, function: &Function) -> Result<Value> {
    let mut spec: Value = serde_json::from_str(include_str!("bundle.json"))?;
    spec["hostname"] = name.into();
    spec["root"]["path"] = serde_json::to_value(&function.rootfs)?;
    if function.uid.unwrap_or(0) == 0 {
        for set in ["bounding", "effective", "permitted"] {
            spec["process"]["capabilities"][set] = json!(CAPABILITIES);
        }
    }
    Ok(spec)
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
    let port = ("PORT".to_owned(), function.port.to_string());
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
