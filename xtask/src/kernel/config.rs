//! Config fragments, and the check that Kconfig kept them.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use crate::files;

/// Options and their values. One that is not set has the value `n`.
///
/// The order matters: of two options in a `choice`, Kconfig takes the later.
#[derive(Default)]
pub struct Config(Vec<(String, String)>);

impl Config {
    /// Merges fragments. A later one overrides an earlier one.
    pub fn read(fragments: &[PathBuf]) -> Result<Self> {
        let mut config = Self::default();
        for path in fragments {
            let fragment = Self::parse(&files::read_text(path)?);
            config.merge(&fragment.map_err(|error| error.context(path.display().to_string()))?);
        }
        Ok(config)
    }

    fn parse(text: &str) -> Result<Self> {
        let mut config = Self::default();
        for line in text.lines().map(str::trim) {
            let unset = line.strip_prefix("# ");
            let unset = unset.and_then(|rest| Some((rest.strip_suffix(" is not set")?, "n")));
            match unset.or(line.split_once('=')) {
                Some((name, value)) if name.starts_with("CONFIG_") => {
                    config.set(name, value);
                }
                _ if line.is_empty() || line.starts_with('#') => {}
                _ => bail!("{line:?} is neither an option nor a comment"),
            }
        }
        Ok(config)
    }

    pub fn merge(&mut self, later: &Self) {
        for (name, value) in &later.0 {
            self.set(name, value);
        }
    }

    fn set(&mut self, name: &str, value: &str) {
        self.0.retain(|(other, _)| other != name);
        self.0.push((name.to_owned(), value.to_owned()));
    }

    fn get(&self, name: &str) -> &str {
        let option = self.0.iter().find(|(other, _)| other == name);
        option.map_or("n", |(_, value)| value)
    }

    /// The text of a .config file.
    pub fn text(&self) -> String {
        let line = |(name, value): &(String, String)| match value.as_str() {
            "n" => format!("# {name} is not set\n"),
            _ => format!("{name}={value}\n"),
        };
        self.0.iter().map(line).collect()
    }

    /// Fails unless `result` has every value that this asks for.
    pub fn check_kept_in(&self, result: &Self) -> Result<()> {
        let mut lost = String::new();
        for (name, wanted) in &self.0 {
            let found = result.get(name);
            if found != wanted {
                lost += &format!("\n  {name} is {found}, not {wanted}");
            }
        }
        ensure!(
            lost.is_empty(),
            "`make olddefconfig` overruled the config; look at what these depend on, \
             or what selects them:{lost}"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(text: &str) -> Config {
        Config::parse(text).unwrap()
    }

    #[test]
    fn a_later_fragment_wins_and_is_written_last() {
        let mut merged = config("# CONFIG_A=1 is a comment\nCONFIG_A=y\nCONFIG_B=\"x=y\"\n");
        merged.merge(&config("# CONFIG_A is not set\n"));
        assert_eq!(merged.text(), "CONFIG_B=\"x=y\"\n# CONFIG_A is not set\n");
        assert!(Config::parse("SMP=y").is_err());
    }

    #[test]
    fn dropped_changed_and_forced_options_are_all_named() {
        let wanted = config("CONFIG_A=y\nCONFIG_B=4\nCONFIG_C=n\n# CONFIG_D is not set\n");
        wanted
            .check_kept_in(&config("CONFIG_A=y\nCONFIG_B=4\n"))
            .unwrap();
        let error = wanted.check_kept_in(&config("CONFIG_B=2\nCONFIG_C=y\n"));
        let lost = "\n  CONFIG_A is n, not y\n  CONFIG_B is 2, not 4\n  CONFIG_C is y, not n";
        assert!(error.unwrap_err().to_string().ends_with(lost));
    }
}
