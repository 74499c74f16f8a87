//! Queued changes that the host has refused. The guest hears of each with the file's attributes,
//! and the log gets it in any case.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::{io, mem};

use super::code_of;
use crate::sync::lock;

const MAX_UNTOLD: usize = 1 << 16;
const MAX_MESSAGES: usize = 8;
const MAX_PATH_CHARS: usize = 200;

#[derive(Default)]
pub struct Failures(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    /// The first errno of each node.
    untold: BTreeMap<u64, u32>,
    messages: Vec<String>,
    unlisted: u64,
}

impl Failures {
    pub(super) fn note(&self, nodes: &[u64], path: &str, error: &io::Error) {
        let mut inner = lock(&self.0);
        let is_news = nodes.iter().any(|node| !inner.untold.contains_key(node));
        for &node in nodes {
            if inner.untold.len() < MAX_UNTOLD {
                inner.untold.entry(node).or_insert(code_of(error));
            }
        }
        if is_news && inner.messages.len() < MAX_MESSAGES {
            let path = String::from_iter(path.chars().take(MAX_PATH_CHARS));
            (inner.messages).push(format!("a change to {path:?} was lost: {error}"));
        } else {
            inner.unlisted += 1;
        }
    }

    /// The errno, or 0.
    pub(super) fn take(&self, node: u64) -> u32 {
        lock(&self.0).untold.remove(&node).unwrap_or(0)
    }

    /// Keeps a file that lacks some writes from taking the place of a whole one.
    pub(super) fn check(&self, node: u64) -> io::Result<()> {
        let code = lock(&self.0).untold.get(&node).copied();
        code.map_or(Ok(()), |code| {
            Err(io::Error::from_raw_os_error(code as i32))
        })
    }

    pub(super) fn untold(&self) -> Vec<(u64, u32)> {
        Vec::from_iter(lock(&self.0).untold.clone())
    }

    pub(super) fn restore(&self, untold: Vec<(u64, u32)>) {
        lock(&self.0).untold = untold.into_iter().take(MAX_UNTOLD).collect();
    }

    pub(super) fn clear(&self) {
        lock(&self.0).untold.clear();
    }

    /// For the log.
    pub fn take_messages(&self) -> Vec<String> {
        let mut inner = lock(&self.0);
        let more = Some(mem::take(&mut inner.unlisted)).filter(|&count| count > 0);
        let mut messages = mem::take(&mut inner.messages);
        messages.extend(more.map(|count| format!("{count} more changes to files were lost")));
        messages
    }
}
