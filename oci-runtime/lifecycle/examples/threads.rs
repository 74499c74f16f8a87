//! Takes several containers through their lives at once, each on a thread of its own.
//!
//! Usage: `threads ROOT SCRIPT ID=BUNDLE...`. The shell script runs in each container, by `exec`.
//! Install this program beside runxc, as it finds guest-init and the kernel in the same way.

use std::path::Path;
use std::{env, thread};

use runxc_lifecycle::{Launch, Options, Runtime};
use rustix::process::{Pid, WaitOptions, waitpid};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result<()> {
    let args: Vec<_> = env::args().skip(1).collect();
    let [root, script, containers @ ..] = &args[..] else {
        return Err("usage: threads ROOT SCRIPT ID=BUNDLE...".into());
    };
    let runtime = &Runtime { root: root.into() };
    thread::scope(|scope| {
        let spawn =
            |container| scope.spawn(move || run(runtime, String::as_str(container), script));
        let threads: Vec<_> = containers.iter().map(spawn).collect();
        (threads.into_iter())
            .try_for_each(|thread| thread.join().map_err(|_| "a thread panicked")?)
    })
}

fn run(runtime: &Runtime, container: &str, script: &str) -> Result<()> {
    let (id, bundle) = container.split_once('=').ok_or("expected ID=BUNDLE")?;
    let detached = || Launch {
        detached: true,
        ..Launch::default()
    };
    let options = Options {
        launch: detached(),
        ..Options::default()
    };
    let mut container = runtime.create(id, Path::new(bundle), options)?;
    let mut exec = || {
        container.start()?;
        let mut process = container.process()?;
        process.args = Some(
            ["sh", "-c", script]
                .map(|word| word.as_bytes().to_vec().into())
                .into(),
        );
        let proxy = Pid::from_raw(container.exec(process, &detached())?);
        let (_, status) = waitpid(proxy, WaitOptions::empty())?.ok_or("no status")?;
        Result::Ok(status.exit_status())
    };
    let status = exec();
    runtime.delete(id, true)?;
    println!("{id}: {}", status?.ok_or("the proxy was killed")?);
    Ok(())
}
