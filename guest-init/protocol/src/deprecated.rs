//! Names from earlier releases.

#[deprecated = "use `Identity`"]
pub type Arrival = crate::Identity;
