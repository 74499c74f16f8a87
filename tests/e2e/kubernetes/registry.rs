//! A registry on the node's loopback. critest pulls its images, so this serves look-alikes of them,
//! made from this machine's busybox and nginx.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::{fs, thread};

use runxc_tests::{Containerd, Run, checkout, json, program, sh};

pub const MIRROR: &str = r#"registry.mirrors."*".endpoint = ["http://127.0.0.1:5000"]"#;
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const LAYER: &str = r#"mkdir -p root/var/run root/var/log/nginx root/var/lib/nginx root/www; cd root
    tar --extract --file "$1"
    for tool in /usr/sbin/nginx /usr/bin/pgrep /usr/bin/ipcs; do
        ldd $tool | grep -o '/[^ ]*' | xargs cp --parents --target-directory . $tool
    done
    install --mode 4755 "$2" bin/nonewprivs
    echo page >www/index.html
    echo default-user:x:1000:1000::/:/bin/sh >>etc/passwd
    printf '%s\n' default-user:x:1000: group-defined-in-image:x:50000:default-user >>etc/group
    for port in 80 12003; do
        echo "daemon off; pid /var/run/nginx.pid; events {} http { server { listen $port; root /www; } }" >etc/$port.conf
    done
    tar --create --file ../layer .; cd ..; rm -r root"#;

pub fn serve(node: &Containerd) {
    let dir = node.path("registry");
    fs::create_dir(&dir).unwrap();
    let mut make = sh(LAYER);
    make.arg(checkout().join("target/podman/busybox.tar"));
    make.arg(program("effective_uid"))
        .current_dir(&dir)
        .run()
        .ok();
    let layer = store(&dir, "layer", "layer.v1.tar");
    let httpd = "echo httpd -D FOREGROUND >&2; exec httpd -f -h /www";
    for (name, command) in [
        ("busybox", json!(["sh"])),
        ("test-image-predefined-group", json!(["sh"])),
        ("nginx", json!(["nginx", "-c", "/etc/80.conf"])),
        (
            "hostnet-nginx-amd64",
            json!(["nginx", "-c", "/etc/12003.conf"]),
        ),
        ("httpd", json!(["sh", "-c", httpd])),
        ("nonewprivs", json!(["nonewprivs"])),
    ] {
        let config = json!({"architecture": "amd64", "os": "linux",
            "config": {"Cmd": command, "Env": ["PATH=/bin:/usr/bin:/usr/sbin"]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]}});
        fs::write(dir.join("config"), config.to_string()).unwrap();
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "layers": [layer],
            "config": store(&dir, "config", "config.v1+json")});
        fs::write(dir.join(name), manifest.to_string()).unwrap();
    }
    let listener = (node.network).within(|| TcpListener::bind("127.0.0.1:5000").unwrap());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let _ = answer(&client, &dir);
        }
    });
}

/// Renames a file to its digest, and returns its descriptor.
fn store(dir: &Path, name: &str, kind: &str) -> runxc_tests::Value {
    let size = fs::metadata(dir.join(name)).unwrap().len();
    let mut rename = sh("sum=sha256:$(sha256sum <$1 | cut -c 1-64); mv $1 $sum; echo $sum");
    let digest = rename.arg(name).current_dir(dir).run().ok();
    json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "size": size, "digest": digest})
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
