//! Five web servers that serve the same files.

use std::io;
use std::path::Path;
use std::sync::LazyLock;

use super::connection::{Connection, check};
use super::{Service, http, text_for};
use crate::{Container, prepared};

/// From less than a packet to more than a socket's first window.
const FILE_SIZES: [usize; 8] = [612, 1, 100, 1000, 1500, 4096, 9000, 70_000];

static FILES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let sizes = (0..).zip(FILE_SIZES);
    sizes.map(|(seed, size)| text_for(seed, size)).collect()
});

const WEB: Service = Service {
    name: "",
    system_interface: "glibc",
    port: 80,
    set_up: with_files,
    connect: Connection::tcp,
    request: fetch,
    audit: None,
};

pub const NGINX: Service = Service {
    name: "nginx",
    set_up: |container| {
        container.rootfs.write("/var/lib/nginx/.keep", "");
        let settings = include_str!("nginx.conf");
        container.rootfs.write("/etc/nginx/nginx.conf", settings);
        with_files(container).args(&["nginx"])
    },
    ..WEB
};

pub const CPYTHON: Service = Service {
    name: "CPython",
    set_up: |container| {
        // As process 1 it would ignore SIGTERM.
        with_files(container).sh("trap 'kill $!; wait $!' TERM
            /usr/bin/python3 -m http.server --protocol HTTP/1.1 --directory /www 80 2>/tmp/log &
            wait $! || { status=$?; tail /tmp/log; exit $status; }")
    },
    ..WEB
};

pub const NODE: Service = Service {
    name: "Node.js",
    set_up: |container| {
        let program = "process.on('SIGTERM', () => process.exit());
            http.createServer({keepAliveTimeout: 0}, (request, response) =>
                fs.readFile('/www' + request.url, (_, data) => response.end(data))).listen(80)";
        with_files(container).args(&["node", "--eval", program])
    },
    ..WEB
};

pub const JVM: Service = Service {
    name: "JVM",
    set_up: |mut container| {
        // Debian keeps the JVM's settings outside /usr.
        for entry in Path::new("/etc").read_dir().unwrap() {
            let path = entry.unwrap().path().display().to_string();
            if path.starts_with("/etc/java-") {
                container = container.bind(&path, &path, "ro");
            }
        }
        let no_delay = "-Dsun.net.httpserver.nodelay=true";
        with_files(container)
            .bind(prepared("workloads").join("classes"), "/classes", "ro")
            .args(&["java", no_delay, "-cp", "/classes", "Files"])
    },
    ..WEB
};

pub const MUSL: Service = Service {
    name: "musl server",
    system_interface: "musl",
    set_up: |container| with_files(container).program(&["musl_httpd"]),
    ..WEB
};

fn with_files(container: Container) -> Container {
    for (number, text) in FILES.iter().enumerate() {
        container.rootfs.write(&format!("/www/{number}"), text);
    }
    container
}

fn fetch(connection: &mut Connection, number: u64) -> io::Result<()> {
    let file = number as usize % FILES.len();
    check(&http::get(connection, &format!("/{file}"))?, &FILES[file])
}
