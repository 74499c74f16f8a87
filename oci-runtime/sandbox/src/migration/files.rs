//! Carries the roots and volumes that the two hosts do not share.
//!
//! | Sender | Receiver |
//! |---|---|
//! | `ListFiles` | `Trees`, frames with what each has, and `Ready` |
//! | `Growth`, once the read-only trees are found equal | `Ready`, if it has the room |
//! | Frames of changes, in each pass | |

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use runxc_error::{Context, Error, Result};
use runxc_file_sync::{Change, Item, Source, Target};
use runxc_sys::trace;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::storage::{Storage, Tree};
use super::wire::{self, Frame, Message, Wire};

const FRAME_SIZE: usize = 512 << 10;
/// So that the other end does not take a long search for silence.
const FRAME_PERIOD: Duration = Duration::from_millis(250);

/// What the destination wants for one tree that it does not share.
#[derive(Debug, Serialize, Deserialize)]
pub struct Choice {
    /// Among the VM's containers.
    container: usize,
    place: String,
    action: Action,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Action {
    Copy,
    /// It is read-only there, and others may be using it.
    Compare,
    /// It lies at this path in the tree of an earlier choice.
    Within(usize, PathBuf),
}

/// Gathers records into frames. Each record has the number of its choice.
struct Packer<'a, L> {
    wire: &'a mut Wire<L>,
    frame: Vec<u8>,
    last: Instant,
    /// The link's, which would otherwise pass for a file's.
    failure: Option<Error>,
}

impl<'a, L: Read + Write> Packer<'a, L> {
    fn new(wire: &'a mut Wire<L>) -> Self {
        Self {
            wire,
            frame: vec![0],
            last: Instant::now(),
            failure: None,
        }
    }

    fn add(&mut self, tree: usize, record: &impl Serialize) -> io::Result<()> {
        postcard::to_io(&(tree, record), &mut self.frame).map_err(io::Error::other)?;
        self.tick()
    }

    fn tick(&mut self) -> io::Result<()> {
        if self.frame.len() >= FRAME_SIZE || self.last.elapsed() >= FRAME_PERIOD {
            self.failure = self.send().err();
        }
        self.failure
            .as_ref()
            .map_or(Ok(()), |_| Err(io::ErrorKind::BrokenPipe.into()))
    }

    fn send(&mut self) -> Result<()> {
        self.wire.send_files(&self.frame)?;
        self.frame.truncate(1);
        self.last = Instant::now();
        Ok(())
    }

    fn explain<T>(&mut self, result: io::Result<T>, what: impl std::fmt::Display) -> Result<T> {
        self.failure.take().map_or(result.context(what), Err)
    }
}

/// The first byte keeps a frame from looking compressed.
fn unpack<T: DeserializeOwned>(
    frame: &[u8],
    mut take: impl FnMut(usize, T) -> Result<()>,
) -> Result<()> {
    let mut rest = frame.get(1..).unwrap_or_default();
    while !rest.is_empty() {
        let ((tree, record), after) =
            postcard::take_from_bytes(rest).map_err(|_| wire::unexpected())?;
        take(tree, record)?;
        rest = after;
    }
    Ok(())
}

fn cannot_copy(place: &str) -> String {
    format!(
        "cannot copy the container's {}",
        runxc_error::printable(place)
    )
}

/// By the number of their choice.
#[derive(Default)]
pub struct Sources(BTreeMap<usize, (String, Source)>);

impl Sources {
    /// `storage` has that of each container.
    pub fn negotiate(wire: &mut Wire<impl Read + Write>, storage: &[Storage]) -> Result<Self> {
        wire.send(&Message::ListFiles)?;
        let Message::Trees(choices) = wire.answer()? else {
            return Err(wire::unexpected());
        };
        let mut sources = Self::open(&choices, storage)?.0;
        loop {
            match wire.receive()? {
                Frame::Files(frame) => unpack(frame, |tree, item: Item| {
                    sources
                        .get_mut(&tree)
                        .map(|it| it.1.learn(item))
                        .ok_or_else(wire::unexpected)
                })?,
                Frame::Message(message) => break message.require_ready()?,
                Frame::Batch(_) => return Err(wire::unexpected()),
            }
        }
        let (mut packer, mut growth) = (Packer::new(wire), BTreeMap::new());
        for (_, (place, source)) in
            sources.extract_if(.., |&tree, _| choices[tree].action == Action::Compare)
        {
            let compared = source.compare(|| packer.tick());
            packer.explain(
                compared,
                format_args!("the container's {place} is read-only, and so is not copied"),
            )?;
        }
        for (&tree, (place, source)) in &sources {
            let bytes = source.growth(|| packer.tick());
            growth.insert(tree, packer.explain(bytes, cannot_copy(place))?);
        }
        wire.send(&Message::Growth(growth))?;
        wire.answer()?.require_ready()?;
        trace::step("files listed");
        Ok(Self(sources))
    }

    fn open(choices: &[Choice], storage: &[Storage]) -> Result<Self> {
        let path_of = |choice: &Choice| {
            let tree = storage
                .get(choice.container)
                .and_then(|all| all.tree(&choice.place));
            tree.map(|tree| tree.path.as_path())
                .ok_or_else(wire::unexpected)
        };
        let mut sources = BTreeMap::new();
        for (number, choice) in choices.iter().enumerate() {
            let (path, place) = (path_of(choice)?, &choice.place);
            if let Action::Within(other, rest) = &choice.action {
                let other = choices[..number].get(*other).ok_or_else(wire::unexpected)?;
                if path_of(other)?.join(rest) != path {
                    let problem = format!(
                        "at the destination it is a part of {}, and here it is not",
                        other.place
                    );
                    return Err(Error::Failed(format!("{}: {problem}", cannot_copy(place))));
                }
            } else {
                sources.insert(
                    number,
                    (
                        place.clone(),
                        Source::open(path).context(cannot_copy(place))?,
                    ),
                );
            }
        }
        Ok(Self(sources))
    }

    /// Sends what has changed since the last pass.
    pub fn pass(&mut self, wire: &mut Wire<impl Read + Write>) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut packer = Packer::new(wire);
        for (&tree, (place, source)) in &mut self.0 {
            let sent = source.pass(&mut |change| match change {
                Change::Nothing => packer.tick(),
                change => packer.add(tree, &change),
            });
            packer.explain(sent, cannot_copy(place))?;
        }
        packer.send()?;
        trace::step("files sent");
        Ok(())
    }
}

#[derive(Default)]
pub struct Targets {
    choices: Vec<Choice>,
    open: BTreeMap<usize, Target>,
}

impl Targets {
    /// `ours` and `theirs` have the storage of each container. Those that are `kept` may not be
    /// overwritten.
    pub fn choose(ours: &[Storage], theirs: &[Storage], kept: &[PathBuf]) -> Result<Self> {
        let mut trees: Vec<(usize, &str, &Tree)> = Vec::new();
        for (container, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
            trees.extend(
                ours.apart_from(theirs)?
                    .into_iter()
                    .map(|(place, tree)| (container, place, tree)),
            );
        }
        trees.sort_by_key(|(.., tree)| (&tree.path, tree.is_read_only));
        let (mut all, mut copied) = (Self::default(), Vec::<(usize, &Path)>::new());
        for (number, (container, place, tree)) in trees.into_iter().enumerate() {
            let target = Target::open(&tree.path).context(cannot_copy(place))?;
            let within = copied
                .iter()
                .find_map(|(other, top)| Some((*other, tree.path.strip_prefix(top).ok()?)));
            let is_empty = target.is_empty().context(cannot_copy(place))?;
            let action = match within {
                Some((other, rest)) => Action::Within(other, rest.into()),
                None if tree.is_read_only && !is_empty => Action::Compare,
                None if kept.contains(&tree.path) && !is_empty => {
                    let advice = "give the receiver --overwrite to replace them";
                    return Err(Error::Failed(format!(
                        "{} has files already; {advice}",
                        tree.path.display()
                    )));
                }
                None => Action::Copy,
            };
            copied.extend((action == Action::Copy).then_some((number, &*tree.path)));
            all.open
                .extend(within.is_none().then_some((number, target)));
            all.choices.push(Choice {
                container,
                place: place.into(),
                action,
            });
        }
        Ok(all)
    }

    pub fn list(&self, wire: &mut Wire<impl Read + Write>) -> Result<()> {
        wire.send(&serde_json::json!({"Trees": self.choices}))?;
        let mut packer = Packer::new(wire);
        for (&tree, target) in &self.open {
            let listed = target.list(|item| packer.add(tree, &item));
            packer.explain(listed, cannot_copy(&self.choices[tree].place))?;
        }
        packer.send()
    }

    pub fn check_room(&self, growth: &BTreeMap<usize, u64>) -> Result<()> {
        let mut needs = BTreeMap::<u64, u64>::new();
        for (tree, bytes) in growth {
            let (target, what) = (
                self.open.get(tree).ok_or_else(wire::unexpected)?,
                cannot_copy(&self.choices[*tree].place),
            );
            let (device, free) = target.room().context(&what)?;
            let need = needs.entry(device).or_default();
            *need = need.saturating_add(*bytes);
            if *need > free {
                let (need, free) = (need.div_ceil(1 << 20), free >> 20);
                return Err(Error::Failed(format!(
                    "{what}: it needs {need} MiB of space, and {free} MiB are free"
                )));
            }
        }
        Ok(())
    }

    pub fn apply(&mut self, frame: &[u8]) -> Result<()> {
        unpack(frame, |tree, change| {
            let choice = self
                .choices
                .get(tree)
                .filter(|choice| choice.action == Action::Copy);
            let (choice, target) = choice
                .zip(self.open.get_mut(&tree))
                .ok_or_else(wire::unexpected)?;
            target.apply(change).map_err(|cause| Error::Io {
                what: cannot_copy(&choice.place),
                cause,
            })
        })
    }
}
