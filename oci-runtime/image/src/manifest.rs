//! Finds the configuration and the layers of an image, in the OCI's format or in Docker's.

use std::collections::BTreeMap;
use std::io::Read;
use std::num::NonZeroU16;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::digest::Digest;

/// Of a manifest or a configuration, as in registries.
const MAX_DOCUMENT: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;
const MAX_NESTED_INDEXES: usize = 4;
const OS: &str = "linux";
const ARCHITECTURE: &str = "amd64";

pub type Stream<'a> = Box<dyn Read + 'a>;

/// A registry, a layout or an archive.
pub trait Source {
    fn open(&self, blob: &Blob) -> Result<Stream<'_>>;

    fn manifest(&self, digest: &Digest) -> Result<Vec<u8>> {
        read_document(self.open(&Blob::Digest(digest.clone()))?)
    }
}

pub enum Blob {
    Digest(Digest),
    /// In an archive of Docker's.
    Path(String),
}

pub struct Contents {
    pub config: Blob,
    /// Each with its size.
    pub layers: Vec<(Blob, u64)>,
}

/// A manifest, or an index of them.
#[derive(Deserialize)]
pub struct Manifest {
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
    #[serde(default)]
    pub manifests: Vec<Descriptor>,
}

#[derive(Deserialize)]
pub struct Descriptor {
    digest: Digest,
    size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

#[derive(Deserialize)]
pub struct Config {
    #[serde(flatten)]
    platform: Platform,
    pub config: Option<RunConfig>,
    pub rootfs: Layers,
}

#[derive(Deserialize)]
pub struct Layers {
    /// Of each layer once it is decompressed.
    pub diff_ids: Vec<Digest>,
}

/// How an image wants to be run.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RunConfig {
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub user: Option<String>,
    exposed_ports: Option<BTreeMap<String, serde_json::Value>>,
}

impl RunConfig {
    /// The TCP port that it exposes, unless there are more.
    pub fn only_port(&self) -> Option<NonZeroU16> {
        let exposed = self.exposed_ports.iter().flat_map(BTreeMap::keys);
        let mut ports = exposed.filter_map(|it| it.trim_end_matches("/tcp").parse().ok());
        ports.next().filter(|_| ports.next().is_none())
    }
}

pub fn read_document(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let len = source.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes)?;
    ensure!(
        len as u64 <= MAX_DOCUMENT,
        "a manifest or configuration is over 4 MiB"
    );
    Ok(bytes)
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).with_context(|| format!("its {what} is not valid"))
}

impl Platform {
    fn fits(&self) -> bool {
        self.os == OS && self.architecture == ARCHITECTURE
    }
}

impl Manifest {
    /// Follows an index to this platform's image.
    pub fn resolve(mut self, source: &dyn Source) -> Result<Contents> {
        for _ in 0..=MAX_NESTED_INDEXES {
            if let Some(config) = self.config {
                let layers = self.layers.into_iter().flatten();
                return Ok(Contents {
                    config: Blob::Digest(config.digest),
                    layers: (layers.map(|it| (Blob::Digest(it.digest), it.size))).collect(),
                });
            }
            let fits = |it: &&Descriptor| it.platform.as_ref().is_none_or(Platform::fits);
            let missing = || format!("it has no image for {OS}/{ARCHITECTURE}");
            let digest = &self
                .manifests
                .iter()
                .find(fits)
                .with_context(missing)?
                .digest;
            let bytes = source.manifest(digest)?;
            digest
                .check(&Digest::of(&bytes))
                .context("a manifest is damaged")?;
            self = parse(&bytes, "manifest")?;
        }
        bail!("its indexes are nested too deeply")
    }
}

impl Contents {
    /// Returns the configuration's text too.
    pub fn read_config(&self, source: &dyn Source) -> Result<(Config, Vec<u8>)> {
        let bytes = read_document(source.open(&self.config)?)?;
        if let Blob::Digest(digest) = &self.config {
            (digest.check(&Digest::of(&bytes))).context("its configuration is damaged")?;
        }
        let config: Config = parse(&bytes, "configuration")?;
        let (Platform { os, architecture }, count) = (&config.platform, self.layers.len());
        ensure!(
            config.platform.fits(),
            "it is for {:.40?}, not {OS}/{ARCHITECTURE}",
            format!("{os}/{architecture}")
        );
        ensure!(count <= MAX_LAYERS, "it has over {MAX_LAYERS} layers");
        let listed = config.rootfs.diff_ids.len();
        ensure!(
            count == listed,
            "it has {count} layers, and digests for {listed}"
        );
        Ok((config, bytes))
    }
}
