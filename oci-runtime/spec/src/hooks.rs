//! The stages at which OCI hooks run.

use oci_spec::runtime::{Hook, Hooks};
use runxc_error::{Error, Result};

use crate::items;

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Prestart,
    CreateRuntime,
    CreateContainer,
    StartContainer,
    Poststart,
    Poststop,
}

impl Stage {
    pub const ALL: [Self; 6] = [
        Self::Prestart,
        Self::CreateRuntime,
        Self::CreateContainer,
        Self::StartContainer,
        Self::Poststart,
        Self::Poststop,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Prestart => "prestart",
            Self::CreateRuntime => "createRuntime",
            Self::CreateContainer => "createContainer",
            Self::StartContainer => "startContainer",
            Self::Poststart => "poststart",
            Self::Poststop => "poststop",
        }
    }

    pub fn of(self, hooks: &Hooks) -> &[Hook] {
        items(match self {
            Self::Prestart => hooks.prestart(),
            Self::CreateRuntime => hooks.create_runtime(),
            Self::CreateContainer => hooks.create_container(),
            Self::StartContainer => hooks.start_container(),
            Self::Poststart => hooks.poststart(),
            Self::Poststop => hooks.poststop(),
        })
    }
}

pub fn check(hooks: &Hooks) -> Result<()> {
    for stage in Stage::ALL {
        for (index, hook) in stage.of(hooks).iter().enumerate() {
            let field = format!("hooks.{}[{index}]", stage.name());
            if hook.path().is_relative() {
                return Err(Error::invalid(field, "its path must be absolute"));
            }
            if hook.timeout().is_some_and(|seconds| seconds <= 0) {
                return Err(Error::invalid(field, "its timeout must be above zero"));
            }
        }
    }
    Ok(())
}

#[test]
fn a_relative_path_or_a_timeout_of_zero_is_refused() {
    let refusal = |hook| {
        let hooks = serde_json::json!({"poststop": [{"path": "/bin/true"}, hook]});
        let checked = check(&serde_json::from_value(hooks).unwrap());
        checked.unwrap_err().to_string()
    };
    assert_eq!(
        refusal(serde_json::json!({"path": "true"})),
        "invalid hooks.poststop[1]: its path must be absolute"
    );
    assert!(refusal(serde_json::json!({"path": "/bin/true", "timeout": 0})).contains("above zero"));
}
