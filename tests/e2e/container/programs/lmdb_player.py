"""Adds to a count in LMDB, beside other players, and waits until it has seen all their turns."""

import sys
import time

import lmdb

players, turns = map(int, sys.argv[1:])
database = lmdb.open(".", map_size=1 << 30, sync=False)


def add(key):
    with database.begin(write=True) as transaction:
        count = int(transaction.get(key, b"0")) + 1
        transaction.put(key, b"%d" % count)
        # The file grows under the others' mappings.
        transaction.put(key + b"%d" % count, bytes(5000))


def await_count(key, count):
    while True:
        with database.begin() as transaction:
            if int(transaction.get(key)) == count:
                return
        time.sleep(0.05)


add(b"ready")
await_count(b"ready", players)
for _ in range(turns):
    add(b"turns")
await_count(b"turns", players * turns)
print(database.stat()["entries"])
