//! An image registry at 127.0.0.1:5000 of a network namespace.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::{fs, thread};

use crate::{Namespace, Run, Value, json, sh};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// Its directory has a file for each digest, and for each image's name. It ignores tags.
pub struct Registry(PathBuf);

impl Registry {
    pub fn serve(network: &Namespace, dir: &Path) -> Self {
        fs::create_dir(dir).unwrap();
        let listener = network.within(|| TcpListener::bind("127.0.0.1:5000").unwrap());
        let own = dir.to_owned();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let _ = answer(&client, &own);
            }
        });
        Self(dir.into())
    }

    /// Takes the archive away, and returns its descriptor.
    pub fn add_layer(&self, tar: &Path) -> Value {
        self.store(tar, "layer.v1.tar")
    }

    pub fn add_image(&self, name: &str, layers: &[&Value], config: Value) {
        let ids = Vec::from_iter(layers.iter().map(|layer| &layer["digest"]));
        let config = json!({"architecture": "amd64", "os": "linux", "config": config,
            "rootfs": {"type": "layers", "diff_ids": ids}});
        fs::write(self.0.join("config"), config.to_string()).unwrap();
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "layers": layers,
            "config": self.store(&self.0.join("config"), "config.v1+json")});
        fs::write(self.0.join(name), manifest.to_string()).unwrap();
    }

    fn store(&self, file: &Path, kind: &str) -> Value {
        let size = fs::metadata(file).unwrap().len();
        let mut rename = sh("sum=sha256:$(sha256sum <$1 | cut -c 1-64); mv $1 $sum; echo $sum");
        let digest = rename.arg(file).current_dir(&self.0).run().ok();
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "size": size, "digest": digest})
    }
}

fn answer(mut client: &TcpStream, dir: &Path) -> io::Result<()> {
    let lines = BufReader::new(client).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let words: Vec<_> = head
        .iter()
        .flat_map(|line| line.split([' ', '?']))
        .collect();
    let name = match words
        .get(1)
        .map(|path| Vec::from_iter(path.rsplit('/')))
        .as_deref()
    {
        Some([_, "manifests", name, ..] | [name, "blobs", ..]) => *name,
        _ => "unknown",
    };
    let (status, body) = fs::read(dir.join(name)).map_or((404, Vec::new()), |body| (200, body));
    let length = body.len();
    write!(
        client,
        "HTTP/1.0 {status} -\r\nContent-Type: {MANIFEST}\r\nContent-Length: {length}\r\n\r\n"
    )?;
    client.write_all(if words.first() == Some(&"HEAD") {
        &[]
    } else {
        &body
    })
}
