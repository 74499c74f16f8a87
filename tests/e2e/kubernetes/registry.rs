//! A registry on the node's loopback. critest pulls its images, so this serves look-alikes of them,
//! made from this machine's busybox and nginx.

use runxc_tests::{Containerd, Registry, Run, checkout, json, program, sh};

pub const MIRROR: &str = r#"registry.mirrors."*".endpoint = ["http://127.0.0.1:5000"]"#;
const LAYER: &str = r#"mkdir -p root/var/run root/var/log/nginx root/var/lib/nginx root/www; cd root
    tar --extract --file "$1"
    for tool in /usr/sbin/nginx /usr/bin/pgrep /usr/bin/ipcs; do
        ldd $tool | grep -o '/[^ ]*' | xargs cp --parents --target-directory . $tool
    done
    # A test masks ls. As in the real image, it must be no symbolic link, nor built into the shell.
    ln --force bin/busybox bin/ls
    sed --in-place 's/losetup\x00ls\x00/losetup\x00lr\x00/' bin/sh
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
    let registry = Registry::serve(&node.network, &dir);
    let mut make = sh(LAYER);
    make.arg(checkout().join("target/podman/busybox.tar"));
    make.arg(program("effective_uid"))
        .current_dir(&dir)
        .run()
        .ok();
    let layer = registry.add_layer(&dir.join("layer"));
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
        let config = json!({"Cmd": command, "Env": ["PATH=/bin:/usr/bin:/usr/sbin"]});
        registry.add_image(name, &[&layer], config);
    }
}
