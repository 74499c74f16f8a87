//! Messages, locks and blocking work.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{Write, stderr};
use std::sync::Mutex;

use anyhow::Result;
use hyper::body::Bytes;
use indicatif::{ProgressBar, ProgressStyle};
use runxc_image::Progress;
pub use runxc_sys::lock;
use tokio::sync::broadcast;

/// How many bytes of a function's output are kept.
const LOG_SIZE: usize = 256 << 10;
const LOG_BACKLOG: usize = 64;

/// A closed stderr is no reason to stop serving.
pub fn say(message: impl Display) {
    let _ = stderr().write_all(line(message).as_bytes());
}

fn line(message: impl Display) -> String {
    format!("runxc-fn: {message}\n")
}

/// Unlike a future, the work goes on to its end if nobody waits for it.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    finished(tokio::task::spawn_blocking(work)).await
}

/// The same for a future.
pub async fn uninterrupted<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    finished(tokio::spawn(work)).await
}

async fn finished<T>(task: tokio::task::JoinHandle<T>) -> T {
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The program is ending.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// So many random bytes, in hexadecimal.
pub fn random_name<const N: usize>() -> Result<String> {
    Ok(hex::encode(runxc_sys::random::<N>()?))
}

/// Shows a pull on stderr, if that is a terminal.
pub fn progress_bar(name: &str) -> impl Fn(Progress) + Send + Sync + use<> {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {bytes}/{total_bytes}");
    let bar = ProgressBar::no_length().with_prefix(format!("pulling {name}"));
    style.into_iter().for_each(|style| bar.set_style(style));
    move |Progress { done, total }| {
        bar.set_length(total);
        bar.set_position(done);
        if done >= total {
            bar.finish_and_clear();
        }
    }
}

/// The latest output of a function, and what the host has said about it.
pub struct Log {
    recent: Mutex<VecDeque<u8>>,
    new: broadcast::Sender<Bytes>,
}

impl Default for Log {
    fn default() -> Self {
        Self {
            recent: Mutex::default(),
            new: broadcast::Sender::new(LOG_BACKLOG),
        }
    }
}

impl Log {
    pub fn add(&self, bytes: &[u8]) {
        let mut recent = lock(&self.recent);
        recent.extend(bytes);
        let excess = recent.len().saturating_sub(LOG_SIZE);
        recent.drain(..excess);
        if self.new.receiver_count() > 0 {
            // The last follower may just have gone.
            let _ = self.new.send(Bytes::copy_from_slice(bytes));
        }
    }

    pub fn say(&self, message: impl Display) {
        say(&message);
        self.add(line(message).as_bytes());
    }

    /// What it has now, and what follows that.
    pub fn follow(&self) -> (Bytes, broadcast::Receiver<Bytes>) {
        let recent = lock(&self.recent);
        (recent.iter().copied().collect(), self.new.subscribe())
    }
}

#[test]
fn a_log_keeps_only_its_end() {
    let log = Log::default();
    log.add(&[b'a'; LOG_SIZE]);
    log.add(b"end");
    let (recent, mut new) = log.follow();
    assert!(recent.len() == LOG_SIZE && recent.ends_with(b"aend"));
    log.add(b"more");
    assert_eq!(new.try_recv().unwrap(), "more");
}
