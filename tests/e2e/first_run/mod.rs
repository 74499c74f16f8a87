//! What a new user tries first.

mod direct_calls;
mod published_port;
mod shell_script;
