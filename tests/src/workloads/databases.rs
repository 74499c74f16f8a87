//! SQL databases, used through their own client programs. A request commits a row and reads it.

use std::io;

use super::connection::Connection;
use super::{Service, text_for};
use crate::{Container, Network};

const NOBODY: u32 = 65534;

pub const POSTGRESQL: Service = Service {
    name: "PostgreSQL",
    system_interface: "glibc",
    port: 5432,
    set_up: |container| {
        as_nobody(container).sh(r#"PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -n1):$PATH
            export PGDATA=/var/tmp/data
            initdb --no-sync --no-locale --auth=trust --username=test
            echo 'host all all samenet trust' >>$PGDATA/pg_hba.conf
            exec postgres -h '*' -k /tmp"#)
    },
    connect: |network, _| {
        let mut psql = network.client("psql");
        psql.args(["--no-psqlrc", "--quiet", "--no-align", "--tuples-only"]);
        psql.args(["--host", Network::SERVER, "--username=test", "postgres"]);
        Connection::through(&mut psql)
    },
    request: commit_and_read,
    audit: Some(sum_up),
};

pub const MARIADB: Service = Service {
    name: "MariaDB",
    system_interface: "glibc",
    port: 3306,
    set_up: |container| {
        as_nobody(container).sh("mkdir -p /var/tmp/data/test
            exec mariadbd --no-defaults --datadir=/var/tmp/data --socket=/tmp/socket \
                --skip-grant-tables --skip-name-resolve --innodb-log-file-size=8M")
    },
    connect: |network, _| {
        let mut client = network.client("mariadb");
        client.args(["--no-defaults", "--batch", "--unbuffered"]);
        client.args(["--skip-column-names", "--host", Network::SERVER, "test"]);
        Connection::through(&mut client)
    },
    request: commit_and_read,
    audit: Some(sum_up),
};

fn as_nobody(container: Container) -> Container {
    container
        .set("/process/user/uid", NOBODY)
        .set("/process/user/gid", NOBODY)
}

fn commit_and_read(connection: &mut Connection, number: u64) -> io::Result<()> {
    if number == 0 {
        let create = "CREATE TABLE item (id BIGINT PRIMARY KEY, body TEXT); SELECT 1;\n";
        connection.ask(create, &["1"])?;
    }
    let body = text_for(number, 100);
    let statements = format!(
        "INSERT INTO item VALUES ({number}, '{body}');\n\
         SELECT UPPER(body) FROM item WHERE id = {number};\n"
    );
    connection.ask(&statements, &[&body.to_uppercase()])
}

fn sum_up(connection: &mut Connection, requests: u64) -> io::Result<()> {
    let query = "SELECT CONCAT(COUNT(DISTINCT body), ' ', SUM(id)) FROM item;\n";
    let sum: u64 = (0..requests).sum();
    connection.ask(query, &[&format!("{requests} {sum}")])
}
