//! Names from earlier releases.

#[deprecated = "use `InitramfsPart`"]
pub type Piece = crate::InitramfsPart;
