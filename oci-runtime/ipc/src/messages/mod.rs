//! Every message between runxc's processes on the host. "Carries" names a descriptor that goes with one.
//!
//! | Module | Asks | Answers | May be another release's |
//! |---|---|---|---|
//! | [`launcher`] | A command, or `runxc-fn` | The launcher | No |
//! | [`setup`] | `create` or `exec` | The proxy that it starts | No |
//! | [`monitor`] | Commands and proxies | The monitor | Yes |
//! | [`network`] | Commands | The proxy that copies the network | Yes |

pub mod launcher;
pub mod monitor;
pub mod network;
pub mod setup;
