//! The service `filesystem.Filesystem`.

use std::path::Path;
use std::time::UNIX_EPOCH;

use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use hyper::header::CONTENT_TYPE;
use runxc_protocol::agent::{Call, ChangeKind, Entry, Event, FileAction, Watch};
use rustix::fs::FileType;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{self, message};
use crate::http::{ApiError, ApiResult};
use crate::sandboxes::agent::{Exchange, on_file, unexpected};
use crate::sandboxes::sandbox::Visit;

/// The host holds such an answer whole.
const MAX_LIST: usize = 8 << 20;

/// The fields of all its requests.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Fields {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

pub async fn serve(visit: Visit, method: &str, request: Request) -> ApiResult<Response> {
    let user = super::user(request.headers());
    let fields: Fields = message(request).await?;
    let watch = Watch {
        is_recursive: fields.recursive,
        has_entries: fields.include_entry,
    };
    let watcher = fields.watcher_id.parse().unwrap_or(0);
    let call = |action| on_file(user, &fields.path, action);
    let action = match method {
        "/Stat" => FileAction::Stat,
        "/MakeDir" => FileAction::MakeDirectory,
        "/Move" => FileAction::Move {
            to: fields.destination,
        },
        // That would be the working directory, with all that is in it.
        "/Remove" if fields.path.is_empty() => {
            return Err(ApiError::invalid("the request has no `path`"));
        }
        "/Remove" => FileAction::Remove,
        "/CreateWatcher" => FileAction::StartWatcher(watch),
        "/RemoveWatcher" => FileAction::StopWatcher { watcher },
        "/ListDir" => {
            return collect(
                &visit,
                &call(FileAction::List {
                    depth: fields.depth,
                }),
                "entries",
                item,
            )
            .await;
        }
        "/GetWatcherEvents" => {
            return collect(
                &visit,
                &call(FileAction::TakeChanges { watcher }),
                "events",
                item,
            )
            .await;
        }
        "/WatchDir" => {
            let events = Exchange::start(&visit.vm.guest, &call(FileAction::Watch(watch))).await?;
            let translate = |event| match event {
                Event::Watching { .. } => Ok(json!({"start": {}})),
                change => Ok(json!({"filesystem": item(change).ok_or_else(unexpected)?})),
            };
            return Ok(connect::stream(
                visit,
                events,
                json!({"keepalive": {}}),
                translate,
            ));
        }
        _ => {
            return Err(ApiError::unsupported(format_args!(
                "filesystem.Filesystem{method}"
            )));
        }
    };
    let answer = match Exchange::start(&visit.vm.guest, &call(action))
        .await?
        .next()
        .await?
    {
        None => json!({}),
        Some(Event::Watching { watcher }) => json!({"watcherId": watcher.to_string()}),
        Some(entry) => json!({"entry": item(entry).ok_or_else(unexpected)?}),
    };
    Ok(Json(answer).into_response())
}

/// An answer whose one field lists the call's events.
pub async fn collect(
    visit: &Visit,
    call: &Call,
    field: &str,
    describe: impl Fn(Event) -> Option<Value>,
) -> ApiResult<Response> {
    let limit = MAX_LIST.min(visit.sandbox.keys().max_output.0 as usize);
    let (mut events, mut text) = (Exchange::start(&visit.vm.guest, call).await?, String::new());
    while let Some(event) = events.next().await? {
        text.extend((!text.is_empty()).then_some(','));
        text += &describe(event).ok_or_else(unexpected)?.to_string();
        if text.len() > limit {
            return Err(ApiError::too_large(format_args!(
                "the list is over {limit} bytes"
            )));
        }
    }
    Ok((
        [(CONTENT_TYPE, "application/json")],
        format!(r#"{{"{field}":[{text}]}}"#),
    )
        .into_response())
}

fn item(event: Event) -> Option<Value> {
    let change = match event {
        Event::Entry(entry) => return Some(describe(&entry)),
        Event::Change(change) => change,
        _ => return None,
    };
    let kind = match change.kind {
        ChangeKind::Create => "EVENT_TYPE_CREATE",
        ChangeKind::Write => "EVENT_TYPE_WRITE",
        ChangeKind::Remove => "EVENT_TYPE_REMOVE",
        ChangeKind::Rename => "EVENT_TYPE_RENAME",
        ChangeKind::Attributes => "EVENT_TYPE_CHMOD",
    };
    Some(json!({"name": change.name, "type": kind, "entry": change.entry.as_deref().map(describe)}))
}

pub fn name_of(entry: &Entry) -> &str {
    Path::new(&entry.path)
        .file_name()
        .and_then(|name| name.to_str())
        .unwrap_or("/")
}

fn describe(entry: &Entry) -> Value {
    let (kind, letter) = match FileType::from_raw_mode(entry.mode) {
        FileType::Directory => ("FILE_TYPE_DIRECTORY", 'd'),
        FileType::Symlink => ("FILE_TYPE_SYMLINK", 'L'),
        _ => ("FILE_TYPE_FILE", '-'),
    };
    let bits = "rwxrwxrwx".char_indices();
    let bits = bits.map(|(n, letter)| {
        if entry.mode & 0o400 >> n != 0 {
            letter
        } else {
            '-'
        }
    });
    json!({
        "name": name_of(entry),
        "type": kind,
        "path": entry.path,
        "size": entry.size.min(i64::MAX as u64).to_string(),
        "mode": entry.mode & 0o777,
        "permissions": String::from_iter([letter].into_iter().chain(bits)),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": super::timestamp(UNIX_EPOCH.checked_add(entry.modified).unwrap_or(UNIX_EPOCH)),
        "symlinkTarget": entry.link_target,
        "isSymlink": entry.link_target.is_some(),
        "metadata": entry.metadata,
    })
}

#[test]
fn any_entry_of_a_guest_can_be_described() {
    runxc_fuzz::run(200, |rng| {
        let entry = Entry {
            path: String::from_utf8_lossy(&runxc_fuzz::mutate_text(rng, "/a/..")).into(),
            mode: runxc_fuzz::number(rng) as u32 & !0o777 | 0o750,
            size: runxc_fuzz::number(rng),
            owner: String::new(),
            group: String::new(),
            modified: std::time::Duration::from_secs(runxc_fuzz::number(rng)),
            link_target: None,
            metadata: [].into(),
        };
        assert!(
            describe(&entry)["permissions"]
                .as_str()
                .unwrap()
                .ends_with("rwxr-x---")
        );
    });
}
