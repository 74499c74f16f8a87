//! Installs the Debian packages that a task needs.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use runxc_kernel::tools;
pub use runxc_kernel::tools::Need;

use crate::command::{Run, as_root};
use crate::{files, paths};

/// Installs whichever of `needs` are missing, or lists them where there is no apt.
pub fn require(needs: &[Need]) -> Result<()> {
    if is_debian() {
        return install(needs.iter().map(|(package, _)| *package));
    }
    tools::check(needs)
}

pub fn is_debian() -> bool {
    Path::new("/etc/debian_version").exists()
}

/// Installs what apt has of `packages`. The tests that need the others will say so.
pub fn install_available(packages: &[String]) -> Result<()> {
    if !is_debian() {
        if !packages.is_empty() {
            eprintln!(
                "xtask: the tests use what Debian calls: {}",
                packages.join(" ")
            );
        }
        return Ok(());
    }
    let missing = missing(packages.iter().map(String::as_str))?;
    if !missing.iter().all(|package| is_available(package)) {
        update_lists()?;
    }
    let (available, unknown): (Vec<_>, Vec<_>) = missing
        .into_iter()
        .partition(|package| is_available(package));
    if !unknown.is_empty() {
        eprintln!("xtask: this Debian has no {}", unknown.join(" "));
    }
    install(available)
}

fn missing<'a>(packages: impl IntoIterator<Item = &'a str>) -> Result<BTreeSet<&'a str>> {
    let installed = Command::new("dpkg-query")
        .args([
            "--show",
            "--showformat=${db:Status-Status} ${Package}, ${Provides}\n",
        ])
        .read()?;
    let installed = installed_names(&installed);
    Ok(packages
        .into_iter()
        .filter(|p| !installed.contains(p))
        .collect())
}

/// Installs those of the named Debian packages that are not installed.
pub fn install<'a>(packages: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let missing = missing(packages)?;
    if missing.is_empty() {
        return Ok(());
    }
    let _lock = lock_apt()?;
    let names = Vec::from_iter(missing).join(" ");
    eprintln!("xtask: installing Debian packages: {names}");
    as_root("sh")
        .args(["-c", include_str!("install-packages.sh"), "xtask"])
        .args(names.split(' '))
        .run()
        .with_context(|| format!("cannot install {names}"))
}

/// Real and virtual package names, from lines of `STATUS NAME, PROVIDED (= VERSION), ...`.
fn installed_names(listing: &str) -> BTreeSet<&str> {
    listing
        .lines()
        .filter_map(|line| line.strip_prefix("installed "))
        .flat_map(|names| names.split(','))
        .filter_map(|name| name.split_whitespace().next())
        .collect()
}

/// Whether apt has a version of `package` to install.
pub fn is_available(package: &str) -> bool {
    is_debian()
        && Command::new("apt-cache")
            .args(["show", "--no-all-versions", package])
            .stdin(Stdio::null())
            .output()
            .is_ok_and(|shown| shown.status.success() && !shown.stdout.is_empty())
}

/// apt does not wait for its lists, and two installations would share one policy-rc.d.
fn lock_apt() -> Result<File> {
    files::lock(&paths::cache()?.join("apt.lock"))
}

pub fn update_lists() -> Result<()> {
    let _lock = lock_apt()?;
    as_root("apt-get").args(["update", "-qq"]).run()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn provided_names_count_and_removed_packages_do_not() {
        let listing =
            "installed gawk, awk (= 1), nawk\nconfig-files nginx, httpd\ninstalled bc, \n";
        assert_eq!(
            installed_names(listing),
            BTreeSet::from(["awk", "bc", "gawk", "nawk"])
        );
    }
}
