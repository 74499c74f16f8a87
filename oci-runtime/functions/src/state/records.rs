//! A directory of JSON files, each with a version, and each replaced whole.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
const EXTENSION: &str = "json";

pub struct Records(PathBuf);

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

impl Records {
    pub fn open(dir: PathBuf) -> Result<Self> {
        super::make_private_directory(&dir).map(|()| Self(dir))
    }

    /// It also removes what an interrupted write has left. One record that cannot be read fails it,
    /// so that nothing which that names is taken for unused.
    pub fn read_all<T: DeserializeOwned>(&self) -> Result<Vec<(String, T)>> {
        let mut all = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let path = entry?.path();
            if path.extension().is_some_and(|it| it == EXTENSION) {
                let what = || format!("cannot read {}; restore or remove it", path.display());
                let name = path.file_stem().unwrap_or_default().to_string_lossy();
                all.push((name.into_owned(), read(&path).with_context(what)?));
            } else {
                fs::remove_file(&path)?;
            }
        }
        Ok(all)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.join(name).with_extension(EXTENSION)
    }

    /// It is on disk when this returns.
    pub fn write(&self, name: &str, record: &impl Serialize) -> Result<()> {
        let write = || {
            let (mut file, version) = (tempfile::NamedTempFile::new_in(&self.0)?, VERSION);
            file.write_all(&serde_json::to_vec(&Versioned { version, record })?)?;
            file.as_file().sync_all()?;
            file.persist(self.path(name))?;
            anyhow::Ok(File::open(&self.0)?.sync_all()?)
        };
        write().with_context(|| format!("cannot write {}", self.path(name).display()))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        match fs::remove_file(self.path(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => (removed.and_then(|()| File::open(&self.0)?.sync_all()))
                .with_context(|| format!("cannot remove {}", self.path(name).display())),
        }
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let Versioned { version, record } = serde_json::from_slice(&fs::read(path)?)?;
    ensure!(
        version == VERSION,
        "this runxc-fn reads version {VERSION}, not {version}"
    );
    Ok(serde_json::from_value(record)?)
}

#[test]
fn records_are_read_back_and_a_later_version_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let records = Records::open(dir.path().into()).unwrap();
    let record = serde_json::json!({"key": 1});
    records.write("a", &record).unwrap();
    fs::write(dir.path().join(".tmpHalf"), "{").unwrap();
    assert_eq!(records.read_all().unwrap(), [("a".to_owned(), record)]);
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    fs::write(dir.path().join("b.json"), r#"{"version": 2}"#).unwrap();
    let error = format!("{:#}", records.read_all::<()>().unwrap_err());
    assert!(error.contains("cannot read"), "{error}");
    records.remove("a").unwrap();
    let error = format!("{:#}", records.read_all::<()>().unwrap_err());
    assert!(
        error.contains("b.json") && error.contains("not 2"),
        "{error}"
    );
}
