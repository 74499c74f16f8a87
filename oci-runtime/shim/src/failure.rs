//! Errors in the form that containerd tells apart.

use std::fmt::Display;

use containerd_shim::protos::ttrpc::{self, Code};

pub type Result<T> = ttrpc::Result<T>;

pub fn with_code(code: Code, message: impl Display) -> ttrpc::Error {
    ttrpc::Error::RpcStatus(ttrpc::get_status(code, message.to_string()))
}

pub fn failed(error: impl Display) -> ttrpc::Error {
    with_code(Code::UNKNOWN, format_args!("{error:#}"))
}

pub fn not_found(message: impl Display) -> ttrpc::Error {
    with_code(Code::NOT_FOUND, message)
}

pub fn too_early_or_late(message: impl Display) -> ttrpc::Error {
    with_code(Code::FAILED_PRECONDITION, message)
}

/// containerd takes this as a container that needs no more signals.
pub fn finished() -> ttrpc::Error {
    not_found("process already finished")
}

pub fn of_container(error: runxc_lifecycle::Error) -> ttrpc::Error {
    use runxc_lifecycle::Error;

    match error {
        Error::NotRunning | Error::NotFound(_) => finished(),
        Error::WrongStatus { .. } => too_early_or_late(error),
        _ => failed(error),
    }
}
