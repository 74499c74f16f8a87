//! Messages in the forms that engines read from runc.

use std::fs::File;
use std::io::{Write, stderr};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::time::SystemTime;

use anyhow::{Context, Result};
use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::global::{Global, LogFormat};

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
        format: global.log_format,
    };
    let logger = LOGGER.get_or_init(|| logger);
    log::set_logger(logger).map_err(anyhow::Error::msg)?;
    if let Some(file) = &logger.file {
        runxc_lifecycle::log_from_stand_ins(file.as_fd());
    }
    log::set_max_level(if global.debug {
        LevelFilter::Debug
    } else {
        LevelFilter::Warn
    });
    Ok(())
}

/// An engine may read either the log or stderr, so the error goes to both.
pub fn fatal(error: &anyhow::Error) {
    log::error!("{error:#}");
    if LOGGER.get().is_none_or(|logger| logger.file.is_some()) {
        // There is nowhere else to say it.
        let _ = stderr().write_all(format!("runxc: {error:#}\n").as_bytes());
    }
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
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let message = record.args().to_string();
        let line = match (self.format, &self.file) {
            (LogFormat::Json, _) => format!(
                "{}\n",
                serde_json::json!({"level": level, "msg": message, "time": time})
            ),
            (LogFormat::Text, Some(_)) => format!("time={time:?} level={level} msg={message:?}\n"),
            (LogFormat::Text, None) if level == "error" => format!("runxc: {message}\n"),
            (LogFormat::Text, None) => format!("runxc: {level}: {message}\n"),
        };
        // A log that cannot be written is no reason for a command to fail.
        let _ = match self.file.as_ref() {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => stderr().write_all(line.as_bytes()),
        };
    }

    fn flush(&self) {}
}
