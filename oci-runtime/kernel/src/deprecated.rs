//! Names from earlier releases.

#[deprecated = "use `KernelBuilder`"]
pub type Workshop = crate::KernelBuilder;

#[deprecated = "use `RECIPE_DIRS`"]
pub const RECIPE_FOLDERS: [&str; 2] = crate::RECIPE_DIRS;
