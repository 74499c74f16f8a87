// Drives runxc-fn through E2B's JavaScript SDK, which is not changed in any way.

import assert from "node:assert/strict";
import { log } from "node:console";
import { appendFileSync } from "node:fs";
import { env } from "node:process";
import { setTimeout as sleep } from "node:timers/promises";
import { TextEncoder } from "node:util";
import { CommandExitError, Sandbox, TimeoutError } from "e2b";

const hour = { timeoutMs: 3600_000 };
const background = { background: true, stdin: true, timeoutMs: 0 };

async function until(condition) {
  for (const end = Date.now() + 200_000; !(await condition()); await sleep(200)) {
    assert(Date.now() < end);
  }
}

// In place of a wildcard in the DNS.
function named(box) {
  appendFileSync("hosts", `127.0.0.1 49983-${box.sandboxId}.${env.E2B_DOMAIN} ${box.getHost(8080)}\n`);
  return box;
}

async function commands(box) {
  const result = await box.commands.run("echo $A; echo é >&2");
  assert.deepEqual([result.stdout, result.stderr], ["1\n", "é\n"]);
  await assert.rejects(box.commands.run("exit 7"), (it) => it instanceof CommandExitError && it.exitCode === 7);
  const cat = await box.commands.run("cat", background);
  await box.commands.sendStdin(cat.pid, "in");
  await box.commands.closeStdin(cat.pid);
  assert.equal((await cat.wait()).stdout, "in");
  const sleeper = await box.commands.run("sleep 999", background);
  assert(await sleeper.kill());
  await assert.rejects(sleeper.wait(), CommandExitError);
  await assert.rejects(box.commands.run("sleep 999", { timeoutMs: 3000 }), TimeoutError);
  await until(async () => (await box.commands.list()).length === 0);

  let shown = "";
  const onData = (bytes) => (shown += String.fromCharCode(...bytes));
  const shell = await box.pty.create({ rows: 33, cols: 77, onData, timeoutMs: 0 });
  await box.pty.sendInput(shell.pid, new TextEncoder().encode("stty size; exit\n"));
  await shell.wait();
  assert.match(shown, /33 77/);
}

async function files(box) {
  const data = Uint8Array.from({ length: 300_000 }, (_, n) => n);
  await box.files.write([{ path: "/w/a/é", data: "text" }, { path: "/w/b", data: data.buffer }]);
  assert.equal(await box.files.read("/w/a/é"), "text");
  assert.deepEqual(await box.files.read("/w/b", { format: "bytes" }), data);
  assert.deepEqual((await box.files.list("/w")).map((it) => [it.name, it.type]), [["a", "dir"], ["b", "file"]]);
  const seen = [];
  const watch = await box.files.watchDir("/w", (it) => seen.push(`${it.type} ${it.name}`), { timeoutMs: 0 });
  await box.files.remove("/w/b");
  await until(() => seen.includes("remove b"));
  await watch.stop();
  assert(!(await box.files.exists("/w/b")));
}

async function pauseAndFork(box) {
  const holder = await box.commands.run("read a; read b; echo $a $b", background);
  await box.commands.sendStdin(holder.pid, "before\n");
  await holder.disconnect();
  assert((await box.pause()) && !(await box.isRunning()));
  box = await Sandbox.connect(box.sandboxId, hour);
  for (const copy of [...(await box.fork({ count: 2, ...hour })).map(named), box]) {
    assert.equal(await copy.files.read("/w/a/é"), "text");
    await copy.files.write("/w/a/é", "own");
    const held = await copy.commands.connect(holder.pid, { timeoutMs: 0 });
    await copy.commands.sendStdin(holder.pid, "after\n");
    assert.equal((await held.wait()).stdout, "before after\n");
  }
  assert.equal((await Sandbox.list({ query: { state: ["running"] } }).nextItems()).length, 3);
}

async function port(box) {
  let hasStarted = false;
  const server = await box.commands.run("/programs/function", { ...background, onStdout: () => (hasStarted = true) });
  await until(() => hasStarted);
  assert.equal(await (await globalThis.fetch(`https://${box.getHost(8080)}/echo/hi`)).text(), "hi");
  await server.disconnect();
}

const box = named(await Sandbox.create({ envs: { A: "1" }, ...hour }));
for (const step of [commands, files, pauseAndFork, ...(env.E2B_DOMAIN ? [port] : [])]) {
  await step(box);
}
await assert.rejects(box.getMetrics(), /does not support/);
assert.equal((await box.getInfo()).allowInternetAccess, undefined);
await box.setTimeout(1000);
await until(async () => !(await box.isRunning()));
assert(!(await box.kill()));
log("done");
