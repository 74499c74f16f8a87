//! `cargo xtask dist`: a Debian package, an RPM and a tarball, with the same files.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::command::{Run, cargo};
use crate::packages::{self, Need};
use crate::{build, files, paths};

const NEEDS: &[Need] = &[("dpkg", "dpkg-deb"), ("rpm", "rpmbuild"), ("gzip", "gzip")];

pub fn run() -> Result<()> {
    packages::require(NEEDS)?;
    let (work, out) = (paths::target("dist-work"), paths::target("dist"));
    let _lock = files::lock(&paths::target("dist.lock"))?;
    for dir in [&work, &out] {
        files::remove_dir(dir)?;
        files::create_dir(dir)?;
    }
    let prefix = work.join("prefix");
    build::release(&prefix)?;
    let licences = prefix.join("share/doc/runxc/licences/crates.txt");
    files::write(&licences, licences_of_crates()?.as_bytes(), 0o644)?;

    Command::new("bash")
        .arg("xtask/dist/pack.sh")
        .args([&work, &out])
        .arg(env!("CARGO_PKG_VERSION"))
        .current_dir(paths::checkout())
        .run()?;
    for package in files::list(&out)? {
        println!("{}", package.display());
    }
    Ok(())
}

/// The licence texts of the crates that are linked into the products.
fn licences_of_crates() -> Result<String> {
    let mut tree = cargo();
    tree.args([
        "tree",
        "--edges=normal,no-proc-macro",
        "--prefix=none",
        "--format={p} ",
    ]);
    for product in build::PRODUCTS.into_iter().chain(["guest-init"]) {
        tree.args(["--package", product]);
    }
    let linked = tree.read()?;
    let metadata = cargo()
        .args([
            "metadata",
            "--format-version=1",
            "--filter-platform=x86_64-unknown-linux-gnu",
        ])
        .read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;

    let mut text = String::new();
    for package in metadata["packages"]
        .as_array()
        .context("cargo lists no packages")?
    {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let title = format!("{} v{} ", field("name"), field("version"));
        if package["source"].is_null() || !linked.lines().any(|line| line.starts_with(&title)) {
            continue;
        }
        text += &format!(
            "==== {title}({}) {}\n\n",
            field("license"),
            field("repository")
        );
        for file in files::list(&Path::new(field("manifest_path")).with_file_name(""))? {
            let name = files::name(&file).to_uppercase();
            if file.is_file()
                && ["LICEN", "COPYING", "NOTICE"]
                    .iter()
                    .any(|start| name.starts_with(start))
            {
                text += &String::from_utf8_lossy(&files::read(&file)?);
                text.push('\n');
            }
        }
    }
    Ok(text)
}
