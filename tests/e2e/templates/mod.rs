//! Containers start as clones of a boot template.

mod clones;
mod store;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use runxc_tests::{Container, Output, Run, Running, Value, scratch};
use tempfile::TempDir;

/// Settings with a directory of templates that no other test uses.
struct Host(TempDir);

impl Host {
    fn new(settings: &str) -> Self {
        let host = Self(scratch());
        let text = format!("template_dir = {:?}\n{settings}", host.templates());
        fs::write(host.0.path().join("config.toml"), text).unwrap();
        host
    }

    fn templates(&self) -> PathBuf {
        self.0.path().join("templates")
    }

    fn configure(&self, mut command: Command) -> Command {
        command.env("RUNXC_CONFIG", self.0.path().join("config.toml"));
        command
    }

    fn run(&self, container: &Container) -> Output {
        self.configure(container.command(&["run"])).run()
    }

    fn spawn(&self, container: &Container) -> Running {
        self.configure(container.command(&["run"])).start()
    }

    fn template(&self, words: &[&str]) -> Output {
        let mut command = self.configure(Command::new("runxc"));
        command.arg("template").args(words).run()
    }

    /// One field of each template.
    fn list(&self, field: &str) -> Vec<Value> {
        let all = self.template(&["list", "--format=json"]).json();
        let all = all.as_array().unwrap().iter();
        all.map(|template| template[field].clone()).collect()
    }
}

fn monitor_file(container: &Container, name: &str) -> String {
    let monitor = container.helper("runxc:monitor").unwrap();
    fs::read_to_string(format!("/proc/{monitor}/{name}")).unwrap()
}
