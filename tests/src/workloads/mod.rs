//! Unmodified programs at work, for the tests and the benchmarks. Every answer is checked.
//!
//! They come from the packages in tests/e2e/workloads/packages.

mod cluster;
mod connection;
mod databases;
mod gcc;
mod http;
mod key_value;
mod server;
mod web;

pub use cluster::{Balancer, Cluster};
pub use connection::Connection;
pub use databases::{MARIADB, POSTGRESQL};
pub use gcc::GccBuild;
pub use key_value::{ETCD, MEMCACHED, REDIS};
pub use server::{Clients, Server, Service};
pub use web::{CPYTHON, JVM, MUSL, NGINX, NODE};

pub const SERVICES: [&Service; 10] = [
    &NGINX,
    &REDIS,
    &MEMCACHED,
    &POSTGRESQL,
    &MARIADB,
    &ETCD,
    &CPYTHON,
    &NODE,
    &JVM,
    &MUSL,
];

/// `length` hexadecimal digits that differ with `seed`.
fn text_for(seed: u64, length: usize) -> String {
    let word = |place: u64| (seed << 24 | place).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let words = (1..=length.div_ceil(16) as u64).map(|place| format!("{:016x}", word(place)));
    words.collect::<String>()[..length].to_owned()
}
