//! Reads the JSON files that users give, with a limit on their size.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use runxc_error::{Context, Error, Result};
use serde::de::DeserializeOwned;

/// The longest config.json, process or resources file.
const MAX_FILE_MIB: u64 = 8;

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path).context(format_args!("cannot open {}", path.display()))?;
    read_from(file, path.display())
}

pub fn read_from(source: impl Read, name: impl std::fmt::Display) -> Result<Vec<u8>> {
    let (mut text, limit) = (Vec::new(), MAX_FILE_MIB << 20);
    let read = source.take(limit + 1).read_to_end(&mut text);
    if read.context(format_args!("cannot read {name}"))? as u64 > limit {
        let problem = format!("it is over the limit of {MAX_FILE_MIB} MiB");
        return Err(Error::invalid(name, problem));
    }
    Ok(text)
}

/// Parses JSON. An error names the field.
pub fn parse<T: DeserializeOwned>(text: &[u8], name: &str) -> Result<T> {
    // serde would take an array as the fields of a structure, in order.
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err(Error::invalid(name, "it is not a JSON object"));
    }
    let mut json = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        match error.path().to_string().as_str() {
            "." | "?" => Error::invalid(name, error.inner()),
            field => Error::invalid(format!("{field} in {name}"), error.inner()),
        }
    })?;
    json.end().map_err(|error| Error::invalid(name, error))?;
    Ok(value)
}

/// The items of an optional list.
pub fn items<T>(list: &Option<Vec<T>>) -> &[T] {
    list.as_deref().unwrap_or_default()
}
