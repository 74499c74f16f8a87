//! Where an image is, in the words of podman and skopeo.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

const LOCAL_TRANSPORTS: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Reference {
    Registry(oci_client::Reference),
    /// A layout or an archive, and the name of one of its images.
    Local(PathBuf, Option<String>),
}

impl TryFrom<String> for Reference {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let local = LOCAL_TRANSPORTS.iter().find_map(|it| text.strip_prefix(it));
        if let Some(rest) = local.or(text.starts_with(['/', '.']).then_some(&text)) {
            let (path, name) = rest.split_once(':').unzip();
            return Ok(Self::Local(
                path.unwrap_or(rest).into(),
                name.map(Into::into),
            ));
        }
        let parsed = text.strip_prefix("docker://").unwrap_or(&text).parse();
        (parsed.map(Self::Registry)).map_err(|error| format!("{text:?} names no image: {error}"))
    }
}

impl From<Reference> for String {
    fn from(reference: Reference) -> Self {
        reference.to_string()
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Registry(name) => name.fmt(f),
            Self::Local(path, name) => {
                let transport = if path.is_absolute() { "" } else { "oci:" };
                write!(f, "{transport}{}", path.display())?;
                name.iter().try_for_each(|name| write!(f, ":{name}"))
            }
        }
    }
}

impl Reference {
    /// Takes a relative path from `dir`.
    pub fn settle(&mut self, dir: &Path) {
        if let Self::Local(path, _) = self {
            *path = dir.join(&path);
        }
    }
}

#[test]
fn each_spelling_is_understood_and_can_be_read_back() {
    for (text, meaning) in [
        ("python:3", "docker.io/library/python:3"),
        ("docker://localhost:5000/a/b", "localhost:5000/a/b:latest"),
        ("oci:layout:v1", "/etc/layout:v1"),
        ("docker-archive:/a.tar:web:v1", "/a.tar:web:v1"),
        ("./a.tar", "/etc/./a.tar"),
    ] {
        let mut reference = Reference::try_from(text.to_owned()).unwrap();
        reference.settle(Path::new("/etc"));
        assert_eq!(reference.to_string(), meaning);
        assert_eq!(Reference::try_from(meaning.to_owned()), Ok(reference));
    }
    assert!(Reference::try_from("Not An Image".to_owned()).is_err());
}
