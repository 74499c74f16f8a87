use std::collections::BTreeSet;

use runxc_tests::{SandboxHost, json};

use super::{count, start_counter, visit};

#[test]
fn a_fork_has_its_parents_memory_and_files_and_an_identity_of_its_own() {
    let host = SandboxHost::start("", "");
    let parent = host.create(json!({}));
    start_counter(&host, &parent);
    // Enough for the parent to map what it has saved.
    let sum = host.sh(
        &parent,
        "head -c 1m /dev/urandom >/a; for n in $(seq 20); do cat /a; done >/big; md5sum /big",
    );
    assert_eq!(count(&host, &parent), 1);
    let mut waiting = host
        .start_command(&parent, "mkfifo /fifo; echo waiting; cat /fifo")
        .unwrap();
    assert_eq!(waiting.output().unwrap(), "waiting\n");

    let mut all = host.fork(&parent, 2);
    assert_eq!(host.stored("layers"), 1);
    host.sh(&parent, "echo on >/fifo");
    assert_eq!(waiting.output().unwrap(), "on\n");
    all.push(parent);
    let mut unique = BTreeSet::new();
    for sandbox in &all {
        let words = visit(&host, sandbox);
        assert_eq!([&words[0], &words[1], &words[3]], ["2", "2", &sandbox.id]);
        assert!(unique.insert(words[2].clone()) && unique.insert(sandbox.token.clone()));
    }

    // Each generation outlives the one before, and the layers are merged on the way.
    let mut last = all.pop().unwrap();
    all.iter().for_each(|sandbox| host.kill(sandbox));
    for generation in 3..8 {
        let child = host.fork(&last, 1).remove(0);
        host.kill(&std::mem::replace(&mut last, child));
        assert_eq!(count(&host, &last), generation);
        assert!(host.stored("layers") <= 3);
    }
    assert_eq!(host.sh(&last, "md5sum /big"), sum);
    host.kill(&last);
    assert_eq!(host.stored("layers"), 0);
}
