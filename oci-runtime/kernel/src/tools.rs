//! The programs and headers that a task needs.

use anyhow::{Result, ensure};

/// A Debian package, and a file that shows its presence on any distribution.
pub type Need = (&'static str, &'static str);

pub const FOR_A_BUILD: &[Need] = &[
    ("bc", "bc"),
    ("bison", "bison"),
    ("flex", "flex"),
    ("gcc", "gcc"),
    ("git", "git"),
    ("libc6-dev", "stdio.h"),
    ("libelf-dev", "gelf.h"),
    ("make", "make"),
    ("perl", "perl"),
    ("xz-utils", "xz"),
];

/// Fails with a list of what is missing.
pub fn check(needs: &[Need]) -> Result<()> {
    let missing: Vec<_> = needs
        .iter()
        .filter(|(_, file)| !is_present(file))
        .map(|(package, file)| format!("  {file} (Debian's {package})"))
        .collect();
    ensure!(
        missing.is_empty(),
        "install your distribution's packages for:\n{}",
        missing.join("\n")
    );
    Ok(())
}

/// Looks for a program, a header or an absolute path.
fn is_present(file: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(["/usr/sbin", "/sbin", "/usr/libexec", "/usr/include"].map(Into::into))
        .any(|dir| dir.join(file).exists())
}
