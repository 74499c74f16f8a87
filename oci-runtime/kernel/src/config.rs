//! Config fragments, and the check that Kconfig kept them.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use crate::files;

/// Options and their values. One that is not set has the value `n`.
///
/// The order matters: of two options in a `choice`, Kconfig takes the later.
#[derive(Clone, Default)]
pub struct Config(Vec<(String, String)>);

/// What no container runs without.
const VITAL: [&str; 8] = [
    "CONFIG_BINFMT_ELF",
    "CONFIG_BLK_DEV_INITRD",
    "CONFIG_MEMCG",
    "CONFIG_PVH",
    "CONFIG_VIRTIO_FS",
    "CONFIG_VIRTIO_MMIO_CMDLINE_DEVICES",
    "CONFIG_VIRTIO_VSOCKETS",
    "CONFIG_XLIBOS",
];

/// The config that is asked for.
pub struct Wishes {
    pub base: Config,
    /// The user's fragments.
    pub extra: Config,
}

impl Wishes {
    pub fn merged(&self) -> Config {
        let mut all = self.base.clone();
        all.merge(&self.extra);
        all
    }

    /// Fails unless `result` has what was asked for. A fragment may take other options of the
    /// base along, such as those for several CPUs; these are returned.
    pub fn check(&self, result: &Config) -> Result<Vec<String>> {
        let is_plain = self.extra.0.is_empty();
        let lost = if is_plain { &self.base } else { &self.extra }.lost_in(result);
        ensure!(
            lost.is_empty(),
            "`make olddefconfig` overruled the config; look at what these depend on, \
             or what selects them:\n  {}",
            lost.join("\n  ")
        );
        let mut missing = VITAL.to_vec();
        missing.retain(|name| result.get(name) != self.base.get(name));
        ensure!(
            missing.is_empty(),
            "no container can run without {}",
            missing.join(", ")
        );
        Ok(self.merged().lost_in(result))
    }
}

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
        let text = text.trim_start_matches('\u{feff}');
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            let unset = line.strip_prefix("# ");
            let unset = unset.and_then(|rest| Some((rest.strip_suffix(" is not set")?, "n")));
            match unset.or(line.split_once('=')) {
                Some((name, value)) if name.starts_with("CONFIG_") => {
                    config.set(name, value);
                }
                _ if line.is_empty() || line.starts_with('#') => {}
                _ => bail!("line {number}, {line:?}, is neither an option nor a comment"),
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

    /// Describes each value that this asks for and `result` lacks.
    fn lost_in(&self, result: &Self) -> Vec<String> {
        let describe = |(name, wanted): &(String, String)| {
            let found = result.get(name);
            (found != wanted).then(|| format!("{name} is {found}, not {wanted}"))
        };
        self.0.iter().filter_map(describe).collect()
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
        let error = Config::parse("\u{feff}CONFIG_A=y\r\nSMP=y").err().unwrap();
        assert!(error.to_string().starts_with("line 2"), "{error}");
    }

    fn check(base: &str, extra: &str, result: &str) -> Result<Vec<String>> {
        let (base, extra) = (config(base), config(extra));
        Wishes { base, extra }.check(&config(result))
    }

    #[test]
    fn dropped_changed_and_forced_options_are_all_named() {
        let wanted = "CONFIG_A=y\nCONFIG_B=4\nCONFIG_C=n\n# CONFIG_D is not set\n";
        let lost = "\n  CONFIG_A is n, not y\n  CONFIG_B is 2, not 4\n  CONFIG_C is y, not n";
        for (base, extra) in [(wanted, ""), ("", wanted)] {
            check(base, extra, "CONFIG_A=y\nCONFIG_B=4\n").unwrap();
            let error = check(base, extra, "CONFIG_B=2\nCONFIG_C=y\n");
            assert!(error.unwrap_err().to_string().ends_with(lost));
        }
    }

    #[test]
    fn a_fragment_may_take_along_any_option_but_a_vital_one() {
        let base = "CONFIG_SMP=y\nCONFIG_CPUSETS=y\nCONFIG_VIRTIO_FS=y";
        let along = check(base, "CONFIG_SMP=n", "CONFIG_VIRTIO_FS=y").unwrap();
        assert_eq!(along, ["CONFIG_CPUSETS is n, not y"]);
        let error = check(base, "CONFIG_FUSE_FS=n", "").unwrap_err();
        assert!(error.to_string().ends_with("without CONFIG_VIRTIO_FS"));
    }
}
