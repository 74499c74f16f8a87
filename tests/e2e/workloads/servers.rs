//! Servers answer rightly under load, while their hot system calls are being patched.

use runxc_tests::workloads::*;
use runxc_tests::{Container, Runtime, on_both};

const CONNECTIONS: usize = 4;
/// Enough to take each hot site well past the point where it is patched.
const REQUESTS_EACH: u64 = 50;

on_both!(
    nginx,
    redis,
    memcached,
    musl,
    #[ignore = "long"]
    cpython,
    #[ignore = "long"]
    postgresql,
    #[ignore = "long"]
    mariadb,
    #[ignore = "long"]
    etcd,
    #[ignore = "long"]
    node,
    #[ignore = "long"]
    jvm,
);

fn serves(service: &'static Service, runtime: Runtime) {
    let container = Container::system().runtime(runtime).cpus(2);
    let mut server = service.start(container.memory_mib(1024));
    let mut clients = server.connect(CONNECTIONS);
    server.load(&mut clients, REQUESTS_EACH);
    server.audit(&mut clients);
    if runtime == Runtime::Runxc {
        let stats = server.container.stats();
        assert!(stats.calls_direct > REQUESTS_EACH, "{stats:?}");
    }
    drop(clients);
    server.stop();
}

fn nginx(runtime: Runtime) {
    serves(&NGINX, runtime);
}

fn redis(runtime: Runtime) {
    serves(&REDIS, runtime);
}

fn memcached(runtime: Runtime) {
    serves(&MEMCACHED, runtime);
}

fn musl(runtime: Runtime) {
    serves(&MUSL, runtime);
}

fn cpython(runtime: Runtime) {
    serves(&CPYTHON, runtime);
}

fn postgresql(runtime: Runtime) {
    serves(&POSTGRESQL, runtime);
}

fn mariadb(runtime: Runtime) {
    serves(&MARIADB, runtime);
}

fn etcd(runtime: Runtime) {
    serves(&ETCD, runtime);
}

fn node(runtime: Runtime) {
    serves(&NODE, runtime);
}

fn jvm(runtime: Runtime) {
    serves(&JVM, runtime);
}
