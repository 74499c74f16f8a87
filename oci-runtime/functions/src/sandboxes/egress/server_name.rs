//! Finds which server a connection asks for, since many names may share an address.

use httparse::{EMPTY_HEADER, Request, Status};
use hyper::Uri;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_rustls::rustls::server::Acceptor;

use crate::config::Destination;

pub const HTTP: u16 = 80;
pub const HTTPS: u16 = 443;
const MAX_START: usize = 32 << 10;

/// Also returns what it has read. `None` if the client names no server.
pub async fn read(client: &mut (impl AsyncRead + Unpin), port: u16) -> Option<(String, Vec<u8>)> {
    let mut start = Vec::with_capacity(4096);
    while start.len() < MAX_START && client.read_buf(&mut start).await.ok()? > 0 {
        if let Status::Complete(name) = find(&start, port)? {
            return Some((Destination::domain(&name)?, start));
        }
    }
    None
}

fn find(mut start: &[u8], port: u16) -> Option<Status<String>> {
    if port == HTTP {
        return in_request(start);
    }
    let mut acceptor = Acceptor::default();
    while !start.is_empty() {
        acceptor.read_tls(&mut start).ok().filter(|&len| len > 0)?;
        if let Some(accepted) = acceptor.accept().ok()? {
            return Some(Status::Complete(
                accepted.client_hello().server_name()?.into(),
            ));
        }
    }
    Some(Status::Partial)
}

/// A server may prefer a second `Host`, or a name in the target.
fn in_request(start: &[u8]) -> Option<Status<String>> {
    let mut headers = [EMPTY_HEADER; 128];
    let mut request = Request::new(&mut headers);
    if request.parse(start).ok()?.is_partial() {
        return Some(Status::Partial);
    }
    let mut hosts = request
        .headers
        .iter()
        .filter(|it| it.name.eq_ignore_ascii_case("host"));
    let host = Uri::try_from(hosts.next()?.value).ok()?;
    let is_plain = hosts.next().is_none() && request.path?.starts_with('/');
    Some(Status::Complete(host.host().filter(|_| is_plain)?.into()))
}

#[cfg(test)]
mod tests {
    use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    const GET: &str = "GET / HTTP/1.1\r\nHost: a.org:80\r\n\r\n";

    fn hello() -> Vec<u8> {
        let config = ClientConfig::builder_with_provider(crate::http::crypto());
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty());
        let client = ClientConnection::new(
            config.with_no_client_auth().into(),
            "a.org".try_into().unwrap(),
        );
        let mut bytes = Vec::new();
        client.unwrap().write_tls(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn a_name_is_found_once_it_has_all_come() {
        for (start, port) in [(GET.into(), HTTP), (hello(), HTTPS)] {
            assert_eq!(find(&start, port), Some(Status::Complete("a.org".into())));
            assert_eq!(find(&start[..start.len() - 1], port), Some(Status::Partial));
        }
        assert_eq!(find(GET.as_bytes(), HTTPS), None);
        for (old, new) in [
            ("Host", "X"),
            ("\r\n\r\n", "\r\nhost: b.org\r\n\r\n"),
            (" / ", " http://b.org/ "),
        ] {
            assert_eq!(find(GET.replace(old, new).as_bytes(), HTTP), None, "{new}");
        }
    }

    #[test]
    fn fuzz_server_name() {
        runxc_fuzz::run(3000, |rng| {
            let start = runxc_fuzz::mutate_text(rng, GET);
            if let Some(Status::Complete(name)) = find(&start, HTTP) {
                assert!(String::from_utf8_lossy(&start).contains(&name));
            }
        });
    }
}
