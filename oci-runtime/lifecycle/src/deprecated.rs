//! Names from earlier releases.

use crate::Container;

#[deprecated = "use `Template`"]
pub type Nursery = crate::Template;

#[deprecated = "use `Sandbox`"]
pub type Instance = crate::Sandbox;

#[deprecated = "use `PortForwarder`"]
pub type Catcher = crate::PortForwarder;

impl Container {
    #[deprecated = "use `proxy_pid`"]
    pub fn stand_in_pid(&self) -> i32 {
        self.proxy_pid()
    }
}
