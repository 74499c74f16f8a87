//! From one podman to another, each with storage of its own.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use runxc_tests::workloads::Connection;
use runxc_tests::{
    Container, Hosts, Output, Podman, Run, checkout, is_installed, json, missing, scratch,
    unique_name, wait_until,
};
use tempfile::TempDir;

const ADDRESS: &str = "10.0.0.200";
const LIMIT: Duration = Duration::from_secs(900);
const WITH_PROGRAMS: &str = "PATH=/bin; ln -sf usr/lib usr/lib64 /";

struct Podmans {
    dirs: [TempDir; 2],
    hosts: Hosts,
    network: String,
}

impl Podmans {
    fn new() -> Self {
        Podman::make_locks();
        let (dirs, network) = ([(); 2].map(|()| scratch()), unique_name());
        let addresses = json!({"type": "host-local", "ranges": [[{"subnet": "10.0.0.0/24", "rangeStart": "10.0.0.100"}]]});
        let bridge = json!({"type": "bridge", "bridge": "br0", "mtu": 1450, "ipam": addresses, "capabilities": {"ips": true}});
        let config = json!({"cniVersion": "0.4.0", "name": network, "plugins": [bridge]});
        for dir in dirs.iter().map(TempDir::path) {
            fs::write(dir.join("network.conflist"), config.to_string()).unwrap();
            let own = "--root=$d/root --runroot=$d/state --tmpdir=$d/tmp --network-config-dir=$d";
            fs::write(
                dir.join("podman"),
                format!("#!/bin/sh\nd={dir:?}\nexec /usr/bin/podman {own} \"$@\""),
            )
            .unwrap();
            fs::set_permissions(dir.join("podman"), fs::Permissions::from_mode(0o755)).unwrap();
        }
        let all = Self {
            hosts: Hosts::around(Container::busybox()),
            dirs,
            network,
        };
        for side in [0, 1] {
            let mut import = all.on(
                side,
                r#"podman import --quiet --change CMD=["/bin/sleep","1d"]"#,
            );
            import
                .arg(checkout().join("target/podman/busybox.tar"))
                .arg("localhost/busybox")
                .run()
                .ok();
        }
        all
    }

    fn on(&self, side: usize, words: &str) -> Command {
        let mut command = self.hosts.hosts[side].command("env");
        let path = format!(
            "PATH={}:{}",
            self.dirs[side].path().display(),
            std::env::var("PATH").unwrap()
        );
        command.arg(path).args(words.split_whitespace());
        command
    }

    fn podman(&self, side: usize, words: &str) -> String {
        self.on(side, &format!("podman {words}")).run().ok()
    }

    fn run(&self, options: &str, script: &str) {
        let mut run = self.on(0, &format!("podman --runtime runxc run -d --restart=always -v /usr:/usr:ro {options} busybox /bin/sh -ec"));
        run.arg(format!("{WITH_PROGRAMS}; {script}")).run().ok();
    }

    /// As over ssh.
    fn send(&self, side: usize, name: &str, receiving: &str) -> Output {
        let receive = self.on(
            side,
            &format!("runxc migrate receive --podman --from stdio --timeout 10m {receiving}"),
        );
        let words = Vec::from_iter(receive.get_args().map(|word| word.to_str().unwrap()));
        let mut send = self.on(
            1 - side,
            &format!("runxc migrate send --podman {name} --timeout 10m"),
        );
        send.arg(format!("--to=exec:nsenter {}", words.join(" ")))
            .run_within(LIMIT)
    }

    /// `work` is done all the while, with 1, 2, 3... Returns how often.
    fn there_and_back(
        &self,
        name: &str,
        containers: &[&str],
        mut work: impl FnMut(u64) + Send,
    ) -> u64 {
        let (done, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
        thread::scope(|scope| {
            let client = scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    work(done.load(Relaxed) + 1);
                    done.fetch_add(1, Relaxed);
                    thread::sleep(Duration::from_millis(100));
                }
            });
            let moves = AssertUnwindSafe(|| {
                for side in [1, 0] {
                    if side == 0 {
                        self.send(side, name, "")
                            .fails_with("give the receiver --overwrite");
                        assert_eq!(self.podman(side, "ps --all --quiet"), "");
                    }
                    println!("{}", self.send(side, name, ["--overwrite", ""][side]).ok());
                    let goal = done.load(Relaxed) + 10;
                    wait_until("the client", || {
                        done.load(Relaxed) > goal || client.is_finished()
                    });
                    assert_eq!(self.podman(1 - side, "ps --all --quiet"), "");
                    for name in containers {
                        assert!(
                            self.podman(side, "ps --format {{.Names}}")
                                .lines()
                                .any(|it| it == *name)
                        );
                        let mut exec = self.on(side, &format!("podman exec {name} /bin/sh -c"));
                        exec.arg(format!("echo on side {side} >/proc/1/fd/1"))
                            .run()
                            .ok();
                        wait_until("its log", || {
                            self.podman(side, &format!("logs {name}"))
                                .contains("on side")
                        });
                    }
                }
            });
            let moved = catch_unwind(moves);
            is_over.store(true, Relaxed);
            moved.unwrap();
        });
        done.into_inner()
    }
}

impl Drop for Podmans {
    fn drop(&mut self) {
        for side in [0, 1] {
            let _ = self.on(side, "podman pod rm --all --force --time=0").run();
            let _ = self.on(side, "podman rm --all --force --time=0").run();
            let _ = Command::new("umount")
                .arg(self.dirs[side].path().join("root/overlay"))
                .run();
        }
    }
}

#[test]
#[ignore = "long"]
fn postgresql_keeps_every_commit_and_its_clients_connection() {
    if !is_installed("psql") {
        missing!("PostgreSQL is not installed; see tests/e2e/migration/packages");
    }
    let all = Podmans::new();
    let script = "chown nobody /data; export PGDATA=/data/db PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -n1):$PATH
        nobody='/usr/bin/setpriv --reuid=65534 --regid=65534 --clear-groups'
        $nobody initdb --no-sync --no-locale --data-checksums --auth=trust --username=test
        echo 'host all all samenet trust' >>$PGDATA/pg_hba.conf
        ($nobody postgres -h '*' -k /tmp 2>&1; echo ended) & trap 'kill $(head -n1 $PGDATA/postmaster.pid); wait; exit' TERM; wait";
    all.run(
        &format!(
            "--name db -m 256m -v data:/data --network {} --ip {ADDRESS}",
            all.network
        ),
        script,
    );
    let start = std::time::Instant::now();
    while !all.podman(0, "logs db").contains("ready to accept") {
        let restarts = all.podman(0, "inspect --format {{.RestartCount}} db");
        assert!(
            restarts == "0" && start.elapsed() < LIMIT,
            "{}",
            all.on(0, "podman logs db").run()
        );
        thread::sleep(Duration::from_secs(10));
    }
    let mut psql = all.hosts.client.command("psql");
    psql.args([
        "--no-psqlrc",
        "--quiet",
        "--no-align",
        "--tuples-only",
        "--username=test",
        "--host",
        ADDRESS,
        "postgres",
    ]);
    let mut psql = Connection::through(&mut psql).unwrap();
    psql.ask(
        "CREATE TABLE item (id BIGINT PRIMARY KEY); SELECT 1;\n",
        &["1"],
    )
    .unwrap();
    let commit = |number| {
        psql.ask(
            &format!("INSERT INTO item VALUES ({number}) RETURNING id;\n"),
            &[&format!("{number}")],
        )
        .unwrap()
    };
    let count = all.there_and_back("db", &["db"], commit);
    psql.ask("SELECT COUNT(*) FROM item;\n", &[&count.to_string()])
        .unwrap();

    // Without its memory, only the copied files have the commits.
    all.podman(0, "stop --time 0 db");
    let mut recover = all.on(
        0,
        "podman run --rm --network none -v data:/data -v /usr:/usr:ro busybox /bin/sh -ec",
    );
    let query = "rm /data/db/postmaster.pid; echo 'SELECT COUNT(*) FROM item' | /usr/bin/setpriv --reuid=65534 \
        $(ls /usr/lib/postgresql/*/bin/postgres | tail -n1) --single -D /data/db postgres";
    let found = recover.arg(format!("{WITH_PROGRAMS}; {query}")).run().ok();
    assert!(found.contains(&format!("count = \"{count}\"")), "{found}");
}

#[test]
#[ignore = "long"]
fn a_pod_of_a_web_server_and_redis_keeps_its_data_and_connections() {
    let all = Podmans::new();
    let pod = format!(
        "--runtime runxc pod create --name shop --infra-image localhost/busybox --share-parent=false --network {} --ip {ADDRESS}",
        all.network
    );
    all.podman(0, &pod);
    all.run(
        "--pod shop --name redis -v data:/data",
        "exec /usr/bin/redis-server --dir /data --appendonly yes --protected-mode no",
    );
    let page = r#"mkdir -p /www/cgi-bin; printf '#!/bin/sh\necho; /usr/bin/redis-cli llen list' >/www/cgi-bin/count
        chmod +x /www/cgi-bin/count; exec httpd -f -h /www"#;
    all.run("--pod shop --name web", page);
    let connect = |port| {
        all.hosts
            .client
            .within(|| TcpStream::connect((ADDRESS, port)))
    };
    wait_until("both", || connect(6379).and(connect(80)).is_ok());
    let mut redis = Connection::over(connect(6379).unwrap()).unwrap();
    let push = |number| {
        redis
            .ask(
                &format!("RPUSH list {number}\r\n"),
                &[&format!(":{number}")],
            )
            .unwrap()
    };
    let count = all.there_and_back("--pod shop", &["redis", "web"], push);
    let mut wget = all.hosts.client.command("busybox");
    assert_eq!(
        wget.args(["wget", "-qO-", &format!("{ADDRESS}/cgi-bin/count")])
            .run()
            .ok(),
        count.to_string()
    );
    let log = fs::read_to_string(
        all.dirs[0]
            .path()
            .join("root/volumes/data/_data/appendonlydir/appendonly.aof.1.incr.aof"),
    );
    assert_eq!(log.unwrap().matches("RPUSH").count() as u64, count);
    all.podman(0, "pod stop --time 1 shop");
    assert_eq!(all.podman(0, "ps --quiet"), "");
}
