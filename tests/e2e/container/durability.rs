//! What a database has committed outlives its VM.

use std::collections::BTreeSet;

use runxc_tests::{Container, Run, Runtime, json, missing, on_both, prepared, scratch, sh};

on_both!(
    #[ignore = "long"]
    postgresql_keeps_every_committed_row_across_kills
);

const NOBODY: u32 = 65534;
const KILLS: usize = 3;
const COMMITS_BEFORE_A_KILL: u32 = 100;

/// Lists the rows that it finds, then commits more for ever, printing each once it is committed.
/// Frequent checkpoints make recovery depend on the data files as well as on the log.
const SCRIPT: &str = r#"PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -n1):$PATH
    export PGDATA=/volume/data PGHOST=/dev/shm PGUSER=test PGDATABASE=postgres PGCTLTIMEOUT=1000
    rm -f $PGDATA/postmaster.pid
    pg_ctl start >&2 --options "-h '' -k $PGHOST -N 5 -B 4MB --autovacuum=off --jit=off \
        --recovery_init_sync_method=syncfs"
    insert="insert into rows select n, repeat(md5(n::text), 20) from nextval('rows_id_seq') n
        returning 'committed ' || id;"
    {
        echo 'create table if not exists rows (id serial primary key, body text);'
        echo "select 'found ' || id from rows where body = repeat(md5(id::text), 20);"
        echo "select 'recovered';"
        while :; do for n in $(seq 40); do echo "$insert"; done; echo 'checkpoint;'; done
    } | psql --no-psqlrc --quiet --no-align --tuples-only --set ON_ERROR_STOP=1"#;

fn ids(output: &str, prefix: &str) -> BTreeSet<u32> {
    let lines = output.split_inclusive('\n');
    let id = |line: &str| line.strip_prefix(prefix)?.strip_suffix('\n')?.parse().ok();
    lines.filter_map(id).collect()
}

fn postgresql_keeps_every_committed_row_across_kills(runtime: Runtime) {
    let empty = prepared("container").join("database");
    if !empty.exists() {
        missing!("PostgreSQL is not installed");
    }
    let volume = scratch();
    let mut copy = sh(r#"cp -r "$1" "$2/data"; chown -R "$3" "$2""#);
    copy.arg(empty)
        .arg(volume.path())
        .arg(NOBODY.to_string())
        .run()
        .ok();
    let mut committed = BTreeSet::new();
    for _ in 0..=KILLS {
        let container = Container::system()
            .runtime(runtime)
            .memory_mib(512)
            .set("/process/user", json!({"uid": NOBODY, "gid": NOBODY}))
            .bind(&volume, "/volume", "rw")
            .sh(SCRIPT);
        let mut running = container.spawn();
        running.wait_for("recovered");
        let found = ids(&running.stdout(), "found ");
        let lost: Vec<_> = committed.difference(&found).collect();
        assert!(lost.is_empty(), "lost rows {lost:?}");
        println!("{} rows were committed, and all are there", committed.len());

        let last = found.last().unwrap_or(&0);
        running.wait_for(&format!("committed {}\n", last + COMMITS_BEFORE_A_KILL));
        // Every process of the container's cgroup: on runxc, the proxy and the monitor.
        let kill = r#"kill -KILL $(find /sys/fs/cgroup -path "*/$1/*" -name cgroup.procs \
            -exec cat {} + 2>/dev/null | sort -u) || true"#;
        sh(kill).arg(&container.id).run().ok();
        running.wait().exits_with(137);
        committed.extend(ids(&running.stdout(), "committed "));
    }
}
