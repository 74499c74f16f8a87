use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The cause is part of the message, not a source: engines read "no such file or directory"
    /// and "permission denied" in lower case as being about the container's command.
    #[error("cannot {action}: {cause}")]
    Host { action: String, cause: io::Error },
    #[error("{0}")]
    Interface(String),
    #[error("interface {0} does not carry Ethernet frames, so it cannot be passed to a VM")]
    NotEthernet(String),
    #[error(
        "another VM is using this network namespace; containers that share one must have the same --root"
    )]
    InUse,
    #[error(
        "the pod's network namespace has the firewall table {0:?}, which a VM's packets would \
         bypass; have an init container set the rules instead (for Istio, pilot.cni.enabled=false)"
    )]
    Firewall(String),
    #[error("cannot set up the guest's network")]
    Guest(#[from] runxc_protocol::Error),
}

/// Names the action that a failed call was part of.
pub trait Doing<T> {
    fn doing(self, action: impl Into<String>) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: impl Into<String>) -> Result<T, Error> {
        self.map_err(|cause| Error::Host {
            action: action.into(),
            cause: cause.into(),
        })
    }
}
