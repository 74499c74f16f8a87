//! Key-value stores. A request stores a value and reads it back.

use std::io;
use std::time::Instant;

use super::connection::{Connection, check};
use super::{Service, http, text_for};
use crate::support::back_off;
use crate::{TIME_LIMIT, Value, json};

const VALUE_LENGTH: usize = 100;

pub const REDIS: Service = Service {
    name: "redis",
    system_interface: "glibc",
    port: 6379,
    set_up: |container| container.sh("exec redis-server --protected-mode no --dir /tmp --save ''"),
    connect: Connection::tcp,
    request: |connection, number| {
        let value = text_for(number, VALUE_LENGTH);
        connection.ask(&format!("SET {number} {value}\r\n"), &["+OK"])?;
        let header = format!("${VALUE_LENGTH}");
        connection.ask(&format!("GET {number}\r\n"), &[&header, &value])
    },
    audit: Some(|connection, requests| {
        connection.ask("DBSIZE\r\n", &[&format!(":{requests}")])?;
        save_in_a_fork(connection)
    }),
};

fn save_in_a_fork(redis: &mut Connection) -> io::Result<()> {
    redis.ask("BGSAVE\r\n", &["+Background saving started"])?;
    let start = Instant::now();
    loop {
        redis.send("INFO persistence\r\n")?;
        let length: usize = redis.line()?[1..].parse().map_err(io::Error::other)?;
        let info = redis.text(length + "\r\n".len())?;
        let done = [
            "rdb_changes_since_last_save:0\r",
            "rdb_last_bgsave_status:ok",
        ];
        if done.iter().all(|line| info.contains(line)) {
            return Ok(());
        }
        if info.contains("rdb_bgsave_in_progress:0") || start.elapsed() > TIME_LIMIT {
            return Err(io::Error::other(format!("BGSAVE failed:\n{info}")));
        }
        back_off(start);
    }
}

pub const MEMCACHED: Service = Service {
    name: "memcached",
    system_interface: "glibc",
    port: 11211,
    set_up: |container| container.args(&["memcached", "--user=nobody", "--threads=2"]),
    connect: Connection::tcp,
    request: |connection, number| {
        let value = text_for(number, VALUE_LENGTH);
        let set = format!("set {number} 0 0 {VALUE_LENGTH}\r\n{value}\r\n");
        connection.ask(&set, &["STORED"])?;
        recall_from_memcached(connection, number)
    },
    audit: Some(|connection, requests| {
        let mut sample = (0..requests).step_by(17);
        sample.try_for_each(|number| recall_from_memcached(connection, number))
    }),
};

fn recall_from_memcached(connection: &mut Connection, number: u64) -> io::Result<()> {
    let header = format!("VALUE {number} 0 {VALUE_LENGTH}");
    let value = text_for(number, VALUE_LENGTH);
    connection.ask(&format!("get {number}\r\n"), &[&header, &value, "END"])
}

pub const ETCD: Service = Service {
    name: "etcd",
    system_interface: "Go",
    port: 2379,
    set_up: |container| {
        container.sh("trap 'kill $!; wait $!' TERM
            etcd --data-dir /var/tmp/etcd --listen-client-urls http://0.0.0.0:2379 \
                --advertise-client-urls http://localhost:2379 &
            wait $!")
    },
    connect: Connection::tcp,
    request: |connection, number| {
        // The API takes base64, which hexadecimal digits in groups of four already are.
        let (key, value) = (format!("{number:012x}"), text_for(number, VALUE_LENGTH));
        call_etcd(connection, "put", &json!({"key": key, "value": value}))?;
        let found = call_etcd(connection, "range", &json!({"key": key}))?;
        check(found["kvs"][0]["value"].as_str().unwrap_or(""), &value)
    },
    audit: Some(|connection, requests| {
        let all = json!({"key": "AA==", "range_end": "AA==", "count_only": true});
        let found = call_etcd(connection, "range", &all)?;
        check(found["count"].as_str().unwrap_or(""), &requests.to_string())
    }),
};

fn call_etcd(connection: &mut Connection, method: &str, body: &Value) -> io::Result<Value> {
    let answer = http::post(connection, &format!("/v3/kv/{method}"), &body.to_string())?;
    Ok(serde_json::from_str(&answer)?)
}
