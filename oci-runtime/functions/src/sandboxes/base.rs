//! The saved VM that a template's sandboxes start from. It lasts as long as any of them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use runxc_lifecycle::{Sandbox, Template, TemplateOptions};
use runxc_protocol::agent::{Call, Command, Event, FileAction, GATEWAY};
use tokio::time::timeout;

use super::agent::{Exchange, on_file, perform};
use crate::config::Function;
use crate::http::ApiResult;
use crate::recipe::Recipe;
use crate::state::{HOSTS, State, Stored};
use crate::support::{blocking, lock, say};
use crate::warm_up::{Booted, learn_from};

pub const SHELL: &str = "/bin/bash";
pub const OTHER_SHELL: &str = "sh";
/// Of a template's command, which the host prints until it is ready.
const MAX_OUTPUT: usize = 256 << 10;

pub struct Base {
    pub stored: Arc<Stored>,
    options: TemplateOptions,
    /// `None` until a sandbox needs it.
    template: Mutex<Option<Arc<Template>>>,
}

impl Base {
    pub fn of(stored: Arc<Stored>, options: TemplateOptions) -> Self {
        let template = Mutex::default();
        Self {
            stored,
            options,
            template,
        }
    }

    pub async fn make(
        recipe: &Recipe,
        state: Arc<State>,
        options: TemplateOptions,
    ) -> Result<Self> {
        let (origin, copy) = (recipe.origin.clone(), options.clone());
        let template = blocking(move || origin.start(copy)).await?;
        let mut booted = Booted::start(&template, None).await?;
        let set_up = timeout(
            recipe.function.start_timeout.0 * 2,
            set_up(&mut booted, &recipe.function),
        );
        set_up.await.context("its guest does not answer")??;
        let (booted, origin, image) = (
            booted.settle().await?,
            recipe.origin.clone(),
            recipe.image.clone(),
        );
        blocking(move || {
            let stored = state.templates.begin(origin, image)?;
            template.keep_in(booted, &stored.dir)?;
            state.templates.finish(&stored)?;
            let template = Mutex::new(Some(template));
            Ok(Self {
                stored,
                options,
                template,
            })
        })
        .await
    }

    /// It may block. A launcher that has died is started again.
    pub fn template(&self) -> Result<Arc<Template>> {
        let mut slot = lock(&self.template);
        match slot.as_ref().filter(|template| !template.is_lost()) {
            Some(template) => Ok(template.clone()),
            None => Ok(slot
                .insert(self.stored.restore(self.options.clone())?)
                .clone()),
        }
    }

    /// False, with a warning, if what is stored cannot be used.
    pub fn restore(&self) -> bool {
        let mut slot = lock(&self.template);
        *slot = slot
            .take()
            .or_else(|| self.stored.restore_or_warn(self.options.clone()));
        slot.is_some()
    }

    /// One clone runs a command, to show which pages the others will write.
    pub async fn learn_working_set(self: &Arc<Self>, keys: &Function) -> Result<()> {
        let base = self.clone();
        let template = blocking(move || base.template()).await?;
        let spawner = template.clone();
        let (clone, _hold) = blocking(move || spawner.spawn_from(&[], "first")).await?;
        let clone = Arc::new(clone);
        // What it has written by a failure is still worth knowing.
        let _ = timeout(keys.start_timeout.0, run_shell(&clone)).await;
        learn_from(template, clone, Template::learn_from).await
    }

    /// Kills its VMs, and waits until they have gone.
    pub fn close(&self) {
        // One that is lost has nothing left to end.
        let _ = lock(&self.template).take().map(|template| template.close());
    }
}

async fn set_up(booted: &mut Booted, keys: &Function) -> Result<()> {
    let vm = &booted.instance.clone();
    perform(vm, &Call::MakeTunnel).await?;
    let resolver = format!("nameserver {GATEWAY}\n");
    for (path, text) in [
        ("/etc/resolv.conf", resolver.as_str()),
        ("/etc/hosts", HOSTS),
    ] {
        if let Err(error) = replace(vm, path, text).await {
            say(format_args!("names may not resolve in a sandbox: {error}"));
        }
    }
    if let Some(args) = keys.command.clone() {
        let command = Command {
            args,
            ..Command::default()
        };
        let mut run = Exchange::start(vm, &Call::Run(command.into())).await?;
        run.next().await?;
        match keys.port.is_some() || keys.ready.is_some() {
            true => tokio::select! {
                ready = booted.wait_until_ready(keys) => ready?,
                Err(error) = follow(run) => return Err(error),
            },
            false => drop(run),
        }
    }
    // An image need not have a shell.
    let _ = run_shell(vm).await;
    Ok(())
}

/// It may be a link to nowhere.
async fn replace(vm: &Arc<Sandbox>, path: &str, text: &str) -> ApiResult<()> {
    let (root, metadata) = (Some("0:0".to_owned()), BTreeMap::new());
    perform(vm, &on_file(root.clone(), path, FileAction::Remove)).await?;
    let mut file =
        Exchange::start(vm, &on_file(root, path, FileAction::Write { metadata })).await?;
    file.write(text.as_bytes()).await?;
    file.end_write().await.map(drop)
}

/// A command may succeed, and leave its server in the background.
async fn follow(mut run: Exchange) -> Result<()> {
    let mut shown = 0;
    while let Some(event) = run.next().await? {
        match event {
            Event::Output { data, .. } if shown < MAX_OUTPUT => {
                shown += data.len();
                say(String::from_utf8_lossy(&data).trim_end());
            }
            Event::Exited(exit) if exit.status() != 0 => {
                bail!("its command exited with status {}", exit.status())
            }
            _ => {}
        }
    }
    Ok(())
}

/// As the SDKs run every command.
async fn run_shell(vm: &Arc<Sandbox>) -> ApiResult<()> {
    let command = Command {
        args: [SHELL, "-l", "-c", "echo"].map(Into::into).into(),
        fallback: Some(OTHER_SHELL.into()),
        ..Command::default()
    };
    let mut run = Exchange::start(vm, &Call::Run(command.into())).await?;
    while run.next().await?.is_some() {}
    Ok(())
}
