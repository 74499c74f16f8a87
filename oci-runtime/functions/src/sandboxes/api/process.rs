//! The service `process.Process`.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use runxc_protocol::agent::{Call, Command, Event, Selector};
use runxc_protocol::{Exit, MAX_CHUNK, WindowSize};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{self, message};
use super::filesystem::collect;
use crate::http::{ApiError, ApiResult};
use crate::sandboxes::agent::{Exchange, perform, unexpected};
use crate::sandboxes::base::{OTHER_SHELL, SHELL};
use crate::sandboxes::sandbox::Visit;
use crate::support::lock;

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

/// Any request about a command that runs.
#[derive(Deserialize)]
struct About {
    process: Which,
    input: Option<Input>,
    signal: Option<Value>,
    pty: Option<Pty>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Which {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

impl Pty {
    fn size(&self) -> WindowSize {
        WindowSize {
            rows: self.size.rows,
            columns: self.size.cols,
        }
    }
}

impl About {
    fn which(&self) -> Selector {
        match &self.process {
            Which::Pid(pid) => Selector::Pid(*pid),
            Which::Tag(tag) => Selector::Tag(tag.clone()),
        }
    }

    fn input(&self) -> ApiResult<Vec<Call>> {
        let (Input::Stdin(text) | Input::Pty(text)) =
            self.input.as_ref().ok_or_else(|| missing("input"))?;
        let data = BASE64_STANDARD.decode(text).map_err(ApiError::invalid)?;
        let call = |chunk: &[u8]| Call::Input(self.which(), chunk.to_vec().into());
        Ok(data.chunks(8 * MAX_CHUNK).map(call).collect())
    }

    /// E2B has two, and the numbers of the others are taken as Linux's.
    fn signal(&self) -> ApiResult<Call> {
        let signal = self.signal.as_ref().ok_or_else(|| missing("signal"))?;
        let number = match (signal.as_str(), signal.as_i64()) {
            (Some("SIGNAL_SIGKILL"), _) => 9,
            (Some("SIGNAL_SIGTERM"), _) => 15,
            (_, Some(number @ 1..=64)) => number as i32,
            _ => return Err(ApiError::invalid(format_args!("{signal} is not a signal"))),
        };
        Ok(Call::Signal(self.which(), number))
    }
}

fn missing(field: &str) -> ApiError {
    ApiError::invalid(format_args!("the request has no `{field}`"))
}

pub async fn serve(visit: Visit, method: &str, request: Request) -> ApiResult<Response> {
    let calls = match method {
        "/Start" => return Ok(connect::or_empty_stream(start(visit, request).await)),
        "/Connect" => return Ok(connect::or_empty_stream(follow(visit, request).await)),
        "/List" => return list(&visit).await,
        "/SendInput" => message::<About>(request).await?.input()?,
        "/SendSignal" => vec![message::<About>(request).await?.signal()?],
        "/CloseStdin" => vec![Call::CloseInput(message::<About>(request).await?.which())],
        "/Update" => {
            let about: About = message(request).await?;
            Vec::from_iter(
                about
                    .pty
                    .as_ref()
                    .map(|pty| Call::Resize(about.which(), pty.size())),
            )
        }
        _ => {
            return Err(ApiError::unsupported(format_args!(
                "process.Process{method}"
            )));
        }
    };
    for call in calls {
        perform(&visit.vm.guest, &call).await?;
    }
    Ok(Json(json!({})).into_response())
}

async fn start(visit: Visit, request: Request) -> ApiResult<Response> {
    let (user, time_limit) = (
        super::user(request.headers()),
        connect::time_limit(request.headers()),
    );
    let Start {
        process,
        pty,
        tag,
        stdin,
    } = message(request).await?;
    let mut env = lock(&visit.sandbox.record).env.clone();
    env.insert("E2B_SANDBOX_ID".into(), visit.sandbox.id.clone());
    env.extend(process.envs);
    let command = Command {
        fallback: (process.cmd == SHELL).then(|| OTHER_SHELL.into()),
        args: [vec![process.cmd], process.args].concat(),
        cwd: process.cwd,
        terminal: pty.as_ref().map(Pty::size),
        has_input: stdin.unwrap_or(true),
        env,
        user,
        tag,
        time_limit,
    };
    relay(visit, &Call::Run(command.into())).await
}

async fn follow(visit: Visit, request: Request) -> ApiResult<Response> {
    relay(
        visit,
        &Call::Follow(message::<About>(request).await?.which()),
    )
    .await
}

async fn relay(visit: Visit, call: &Call) -> ApiResult<Response> {
    let events = Exchange::start(&visit.vm.guest, call).await?;
    Ok(connect::stream(
        visit,
        events,
        json!({"event": {"keepalive": {}}}),
        translate,
    ))
}

fn translate(event: Event) -> ApiResult<Value> {
    let event = match event {
        Event::Started { pid } => json!({"start": {"pid": pid}}),
        Event::Output { stream, data } => {
            let name = *["pty", "stdout", "stderr"]
                .get(stream as usize)
                .ok_or_else(unexpected)?;
            json!({"data": {name: BASE64_STANDARD.encode(data)}})
        }
        Event::Exited(exit) => {
            let (code, status) = match exit {
                Exit::Code(code) => (code.into(), format!("exit status {code}")),
                Exit::Signal(signal) => (-1, format!("signal: {signal}")),
            };
            let error = (code != 0).then_some(&status);
            json!({"end": {"exitCode": code, "exited": code >= 0, "status": status, "error": error}})
        }
        _ => return Err(unexpected()),
    };
    Ok(json!({"event": event}))
}

async fn list(visit: &Visit) -> ApiResult<Response> {
    let describe = |event| {
        let Event::Running { pid, command } = event else {
            return None;
        };
        let (cmd, args) = command.args.split_first()?;
        let config = json!({"cmd": cmd, "args": args, "envs": command.env, "cwd": command.cwd});
        Some(json!({"pid": pid, "tag": command.tag, "config": config}))
    };
    collect(visit, &Call::Commands, "processes", describe).await
}
