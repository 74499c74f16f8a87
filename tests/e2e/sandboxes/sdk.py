"""Drives runxc-fn through E2B's Python SDK, which is not changed in any way."""

import asyncio
import io
import time
import unittest
import urllib.request

import e2b
from e2b import AsyncSandbox, PtySize, Sandbox, SandboxQuery

check = unittest.TestCase()


def until(condition):
    end = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.2)


def commands(box):
    result = box.commands.run("echo $A $B; pwd; echo é >&2", envs={"B": "2"}, cwd="/tmp")
    check.assertEqual((result.stdout, result.stderr), ("1 2\n/tmp\n", "é\n"))
    with check.assertRaises(e2b.CommandExitException) as caught:
        box.commands.run("exit 7")
    check.assertEqual(caught.exception.exit_code, 7)
    check.assertEqual(box.commands.run("id -un", user="nobody").stdout, "nobody\n")
    check.assertEqual(len(box.commands.run("head -c 1000000 /dev/zero").stdout), 1000000)
    with check.assertRaisesRegex(e2b.InvalidArgumentException, "does not exist"):
        box.commands.run("true", cwd="/missing")

    cat = box.commands.run("cat", background=True, stdin=True, timeout=0)
    check.assertEqual([it.pid for it in box.commands.list()], [cat.pid])
    cat.disconnect()
    cat = box.commands.connect(cat.pid, timeout=0)
    cat.send_stdin("in")
    cat.close_stdin()
    check.assertEqual(cat.wait().stdout, "in")

    sleeper = box.commands.run("sleep 999", background=True, timeout=0)
    assert sleeper.kill()
    check.assertRaises(e2b.CommandExitException, sleeper.wait)
    assert not sleeper.kill()
    check.assertRaises(e2b.TimeoutException, box.commands.run, "sleep 999", timeout=3)
    until(lambda: not box.commands.list())


def terminal(box):
    shell, shown = box.pty.create(PtySize(rows=10, cols=50), timeout=0), []
    box.pty.resize(shell.pid, PtySize(rows=33, cols=77))
    box.pty.send_stdin(shell.pid, b"stty size; exit\n")
    shell.wait(on_pty=shown.append)
    check.assertIn(b"33 77", b"".join(shown))


def files(box):
    data = bytes(range(256)) * 2000
    check.assertEqual(box.files.write("/w/a b/é", "text", metadata={"k": "v"}).name, "é")
    box.files.write("/w/stream", io.BytesIO(data), gzip=True)
    box.files.write_files([{"path": "/w/1", "data": data}, {"path": "/w/2", "data": ""}])
    check.assertEqual(box.files.read("/w/a b/é"), "text")
    check.assertEqual(box.files.read("/w/2"), "")
    assert box.files.read("/w/stream", format="bytes") == data == box.files.read("/w/1", format="bytes")
    info = box.files.get_info("/w/a b/é")
    check.assertEqual((info.size, info.mode, info.owner, info.metadata), (4, 0o644, "root", {"k": "v"}))
    check.assertEqual([it.name for it in box.files.list("/w", depth=2)], ["1", "2", "a b", "é", "stream"])
    check.assertEqual([box.files.make_dir("/w/d"), box.files.make_dir("/w/d")], [True, False])

    watch, seen = box.files.watch_dir("/w", recursive=True), []
    box.files.rename("/w/1", "/w/d/3")
    until(lambda: seen.extend((it.name, it.type.value) for it in watch.get_new_events()) or len(seen) > 1)
    check.assertEqual(seen, [("1", "rename"), ("d/3", "create")])
    watch.stop()

    url = box.download_url("/w/a b/é", use_signature_expiration=600)
    check.assertEqual(urllib.request.urlopen(url).read(), b"text")
    box.files.remove("/w")
    assert not box.files.exists("/w")
    check.assertRaises(e2b.FileNotFoundException, box.files.read, "/w/1")


def pause_and_fork(box):
    holder = box.commands.run("read a; read b; echo $a $b", background=True, stdin=True, timeout=0)
    holder.send_stdin("before\n")
    box.files.write("/kept", "parent")
    assert box.pause() and not box.pause() and not box.is_running()
    check.assertEqual(box.get_info().state, e2b.SandboxState.PAUSED)
    box = Sandbox.connect(box.sandbox_id, timeout=3600)
    for copy in [*box.fork(count=2, timeout=3600), box]:
        check.assertEqual(copy.files.read("/kept"), "parent")
        copy.files.write("/kept", "own")
        held = copy.commands.connect(holder.pid, timeout=0)
        held.send_stdin(copy.sandbox_id + "\n")
        check.assertEqual(held.wait().stdout, f"before {copy.sandbox_id}\n")
    pages, found = Sandbox.list(SandboxQuery(metadata={"a b": "c&d"}), limit=2), []
    while pages.has_next:
        found.append(len(pages.next_items()))
    check.assertEqual(found, [2, 1])


def timeouts(box):
    box.set_timeout(1)
    until(lambda: not box.is_running())
    check.assertRaises(e2b.SandboxNotFoundException, box.get_info)
    check.assertRaises(e2b.SandboxException, box.commands.run, "true")
    assert not box.kill()

    box = Sandbox.create(timeout=3600, lifecycle={"on_timeout": "pause", "auto_resume": True})
    box.files.write("/kept", "yes")
    box.set_timeout(1)
    until(lambda: box.get_info().state == e2b.SandboxState.PAUSED)
    check.assertEqual(box.files.read("/kept"), "yes")
    assert box.kill()


def refusals(box):
    for call in [box.get_metrics, box.create_snapshot, lambda: Sandbox.create(cpu_count=2)]:
        check.assertRaisesRegex(e2b.SandboxException, "does not support", call)
    check.assertRaisesRegex(e2b.SandboxException, "this host has: base", Sandbox.create, "other")
    check.assertRaises(e2b.AuthenticationException, Sandbox.create, api_key="e2b_" + "0" * 40)
    assert box.get_info().allow_internet_access is None


async def asynchronously():
    box, changes = await AsyncSandbox.create(timeout=3600), asyncio.Queue()
    watch = await box.files.watch_dir("/tmp", changes.put_nowait, timeout=0)
    await box.commands.run("touch /tmp/new")
    check.assertEqual((await changes.get()).name, "new")
    await watch.stop()
    await box.kill()


box = Sandbox.create(timeout=3600, envs={"A": "1"}, metadata={"a b": "c&d"})
for step in [commands, terminal, files, refusals, pause_and_fork, timeouts]:
    step(box)
asyncio.run(asynchronously())
print("done")
