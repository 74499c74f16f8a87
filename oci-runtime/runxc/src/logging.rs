//! Messages in the forms that engines read from runc.

use std::fs::File;
use std::io::{Write, stderr};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use log::{Level, LevelFilter, Log, Metadata, Record};
use runxc_lifecycle::{LogFormat, ProxyIo};

use crate::global::Global;

static LOGGER: OnceLock<Logger> = OnceLock::new();

struct Logger {
    file: Option<File>,
    format: LogFormat,
}

pub fn start(global: &Global) -> Result<()> {
    let file = global.log.as_ref().map(|path| {
        let opened = File::options().create(true).append(true).open(path);
        opened.with_context(|| format!("cannot open the log {}", path.display()))
    });
    let logger = Logger {
        file: file.transpose()?,
        format: global.log_format(),
    };
    let logger = LOGGER.get_or_init(|| logger);
    log::set_logger(logger).map_err(anyhow::Error::msg)?;
    log::set_max_level(if global.debug {
        LevelFilter::Debug
    } else {
        LevelFilter::Warn
    });
    Ok(())
}

/// Has a proxy log to the same file.
pub fn proxy_io() -> Result<ProxyIo> {
    let Some(Logger {
        file: Some(file),
        format,
    }) = LOGGER.get()
    else {
        return Ok(ProxyIo::default());
    };
    let file = file
        .try_clone()
        .context("cannot copy the log's descriptor")?;
    Ok(ProxyIo::default().log(file.into(), *format))
}

pub fn fatal(error: &anyhow::Error) {
    match LOGGER.get() {
        Some(_) => log::error!("{error:#}"),
        None => write_to(stderr(), &format!("runxc: {error:#}\n")),
    }
}

fn write_to(mut sink: impl Write, line: &str) {
    // A log that cannot be written is no reason for a command to fail.
    let _ = sink.write_all(line.as_bytes());
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("runxc")
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let level = match record.level() {
            Level::Error => "error",
            Level::Warn => "warning",
            Level::Info => "info",
            Level::Debug | Level::Trace => "debug",
        };
        let (message, is_error) = (record.args().to_string(), record.level() == Level::Error);
        let plain = match is_error {
            true => format!("runxc: {message}\n"),
            false => format!("runxc: {level}: {message}\n"),
        };
        match &self.file {
            Some(file) => write_to(file, &self.format.line(level, &message)),
            None if self.format == LogFormat::Text => write_to(stderr(), &plain),
            None => write_to(stderr(), &self.format.line(level, &message)),
        }
        // An engine may read either the log or stderr.
        if is_error && self.file.is_some() {
            write_to(stderr(), &plain);
        }
    }

    fn flush(&self) {}
}
