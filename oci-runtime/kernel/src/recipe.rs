//! What turns Linux into X-LibOS: the series, the patcher's core and the config fragments.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::config::{Config, Wishes};
use crate::series::Series;
use crate::{files, tree};

/// The directories of the checkout that make up a recipe.
pub const RECIPE_DIRS: [&str; 2] = ["xlibos-patches", "abom/core"];
/// Where the patcher's core lies in the kernel's tree.
pub(crate) const CORE_DIR: &str = "arch/x86/xlibos/core";
const BASE: &str = "base";

/// A directory that holds the [`RECIPE_DIRS`].
pub struct Recipe(pub PathBuf);

impl Recipe {
    pub fn series_dir(&self) -> PathBuf {
        self.0.join(RECIPE_DIRS[0])
    }

    pub fn series(&self) -> Result<Series> {
        Series::read(&self.series_dir())
    }

    pub fn core_files(&self) -> Result<Vec<PathBuf>> {
        let mut sources = files::list(&self.0.join(RECIPE_DIRS[1]))?;
        sources.retain(|path| path.extension().is_some_and(|end| end == "c" || end == "h"));
        Ok(sources)
    }

    /// The file that numbers the contract between a kernel and runxc. It is installed with each.
    pub fn interface(&self) -> PathBuf {
        self.series_dir().join("interface")
    }

    pub(crate) fn core(&self) -> Result<tree::Changes> {
        let place = |path: PathBuf| {
            let name = format!("{CORE_DIR}/{}", files::name(&path));
            Ok((name, Some(tree::File::read(&path)?)))
        };
        self.core_files()?.into_iter().map(place).collect()
    }

    pub(crate) fn wishes(&self, fragments: &[PathBuf]) -> Result<Wishes> {
        let paths = fragments.iter().map(|fragment| self.fragment(fragment));
        Ok(Wishes {
            base: Config::read(&[self.shipped(BASE.as_ref())])?,
            extra: Config::read(&paths.collect::<Result<Vec<_>>>()?)?,
        })
    }

    /// Finds a fragment, given as a file or by the name of a shipped one.
    fn fragment(&self, given: &Path) -> Result<PathBuf> {
        if given.exists() && !given.is_dir() {
            return Ok(given.to_owned());
        }
        let mut names = Vec::new();
        for path in files::list(&self.series_dir().join("config"))? {
            let name = path.file_stem().context("a fragment has no name")?;
            names.extend((name != BASE).then(|| name.display().to_string()));
        }
        ensure!(
            names.iter().any(|name| given == Path::new(name)),
            "the fragment {} is neither a file nor one of {}",
            given.display(),
            names.join(", ")
        );
        Ok(self.shipped(given))
    }

    fn shipped(&self, name: &Path) -> PathBuf {
        let dir = self.series_dir().join("config");
        dir.join(name).with_extension("config")
    }
}
