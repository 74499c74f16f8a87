//! Images in a registry.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, mem};

use anyhow::{Context, Result, bail};
use docker_credential::{CredentialRetrievalError, DockerCredential, get_credential_from_reader};
use futures_util::StreamExt;
use oci_client::client::{ClientConfig, ClientProtocol, SizedStream};
use oci_client::manifest as types;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use tokio::runtime::Runtime;

use crate::digest::Digest;
use crate::manifest::{Blob, Contents, Manifest, Source, Stream, parse};

const CONNECT_LIMIT: Duration = Duration::from_secs(20);
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
const MANIFEST_TYPES: [&str; 4] = [
    types::OCI_IMAGE_INDEX_MEDIA_TYPE,
    types::OCI_IMAGE_MEDIA_TYPE,
    types::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    types::IMAGE_MANIFEST_MEDIA_TYPE,
];
/// The name under which `docker login` keeps the default registry.
const DOCKER_HUB: (&str, &str) = ("docker.io", "https://index.docker.io/v1/");

pub struct Registry {
    client: Client,
    image: Reference,
    auth: RegistryAuth,
    runtime: Runtime,
}

impl Registry {
    pub fn of(image: &Reference) -> Result<Self> {
        // It fails if the program has chosen one already.
        #[expect(deprecated, reason = "its successor takes minutes to compile")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let config = ClientConfig {
            protocol: match is_loopback(image.registry()) {
                true => ClientProtocol::Http,
                false => ClientProtocol::Https,
            },
            connect_timeout: Some(CONNECT_LIMIT),
            read_timeout: Some(SILENCE_LIMIT),
            ..ClientConfig::default()
        };
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        Ok(Self {
            client: config.try_into()?,
            auth: credentials(image.registry())?,
            image: image.clone(),
            runtime: runtime.enable_all().build()?,
        })
    }

    pub fn find(&self) -> Result<Contents> {
        let bytes = self.fetch_manifest(&self.image)?;
        if let Some(wanted) = self.image.digest() {
            let wanted = Digest::try_from(wanted.to_owned()).map_err(anyhow::Error::msg)?;
            wanted.check(&Digest::of(&bytes))?;
        }
        parse::<Manifest>(&bytes, "manifest")?.resolve(self)
    }

    fn fetch_manifest(&self, image: &Reference) -> Result<Vec<u8>> {
        let fetch = (self.client).pull_manifest_raw(image, &self.auth, &MANIFEST_TYPES);
        Ok(self.runtime.block_on(fetch)?.0.into())
    }
}

impl Source for Registry {
    fn open(&self, blob: &Blob) -> Result<Stream<'_>> {
        let Blob::Digest(digest) = blob else {
            bail!("a registry has no paths");
        };
        let digest = digest.to_string();
        let fetch = self.client.pull_blob_stream(&self.image, digest.as_str());
        Ok(Box::new(Download {
            stream: self.runtime.block_on(fetch)?,
            runtime: &self.runtime,
            chunk: Cursor::default(),
            has_ended: false,
        }))
    }

    fn manifest(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.fetch_manifest(&self.image.clone_with_digest(digest.to_string()))
    }
}

struct Download<'a> {
    stream: SizedStream,
    runtime: &'a Runtime,
    chunk: Cursor<Vec<u8>>,
    has_ended: bool,
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.chunk.read(buffer)?;
            if len > 0 || buffer.is_empty() || mem::replace(&mut self.has_ended, true) {
                return Ok(len);
            }
            if let Some(chunk) = self.runtime.block_on(self.stream.next()) {
                (self.chunk, self.has_ended) = (Cursor::new(chunk?.into()), false);
            }
        }
    }
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Where `podman login` and `docker login` write, in the order in which podman looks.
fn auth_files() -> Vec<PathBuf> {
    let below = |variable, rest| Some(PathBuf::from(env::var_os(variable)?).join(rest));
    if let Some(chosen) = env::var_os("REGISTRY_AUTH_FILE") {
        return vec![chosen.into()];
    }
    let files = [
        below("XDG_RUNTIME_DIR", "containers/auth.json"),
        Some("/run/containers/0/auth.json".into()),
        below("HOME", ".config/containers/auth.json"),
        below("DOCKER_CONFIG", "config.json"),
        below("HOME", ".docker/config.json"),
    ];
    files.into_iter().flatten().collect()
}

fn credentials(registry: &str) -> Result<RegistryAuth> {
    let alias = (registry == DOCKER_HUB.0).then_some(DOCKER_HUB.1);
    for path in auth_files().iter().filter(|path| path.exists()) {
        let what = || format!("cannot read {}", path.display());
        for server in [registry].into_iter().chain(alias) {
            let file = BufReader::new(File::open(path).with_context(what)?);
            match get_credential_from_reader(file, server) {
                Ok(DockerCredential::UsernamePassword(name, password)) => {
                    return Ok(RegistryAuth::Basic(name, password));
                }
                Ok(DockerCredential::IdentityToken(_)) => {
                    bail!(
                        "{}: log in with a password, not an identity token",
                        path.display()
                    )
                }
                // A helper fails for a registry that it does not know.
                Err(
                    CredentialRetrievalError::NoCredentialConfigured
                    | CredentialRetrievalError::HelperFailure { .. },
                ) => {}
                Err(error) => return Err(error).with_context(what),
            }
        }
    }
    Ok(RegistryAuth::Anonymous)
}
