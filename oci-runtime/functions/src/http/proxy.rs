//! What a request and its answer go through on their way to and from a server in a VM.

use anyhow::{Result, ensure};
use hyper::body::Body;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;

const WEBSOCKET: &str = "websocket";
/// These concern one connection, and do not pass a proxy.
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// The connection of a client that has asked for a WebSocket.
pub struct Upgrade(OnUpgrade);

pub fn prepare_request(request: &mut Request<impl Body>, path: Uri) -> Option<Upgrade> {
    let asked = request.headers().get(header::UPGRADE);
    let is_websocket =
        asked.is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(WEBSOCKET.as_bytes()));
    let has_length = request.body().size_hint().exact().is_some();
    (*request.uri_mut(), *request.version_mut()) = (path, Version::HTTP_11);
    let headers = request.headers_mut();
    strip(headers);
    if !has_length {
        headers.insert(
            header::TRANSFER_ENCODING,
            HeaderValue::from_static("chunked"),
        );
    }
    (headers.entry(header::HOST)).or_insert(HeaderValue::from_static("localhost"));
    is_websocket.then(|| {
        name_upgrade(request.headers_mut());
        Upgrade(hyper::upgrade::on(request))
    })
}

/// If the server has accepted the WebSocket, returns the work of copying it both ways.
pub fn prepare_response<B>(
    response: &mut Response<B>,
    upgrade: Option<Upgrade>,
) -> Result<Option<impl Future<Output = ()> + use<B>>> {
    *response.version_mut() = Version::HTTP_11;
    strip(response.headers_mut());
    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    ensure!(
        !switches || upgrade.is_some(),
        "it switched protocols unasked"
    );
    Ok(upgrade.filter(|_| switches).map(|Upgrade(client)| {
        name_upgrade(response.headers_mut());
        let server = hyper::upgrade::on(response);
        async move {
            if let Ok((client, server)) = tokio::try_join!(client, server) {
                let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
                // Each side sees the other's failure as a close.
                let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
            }
        }
    }))
}

fn name_upgrade(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static(WEBSOCKET));
}

fn strip(headers: &mut HeaderMap) {
    let named = headers.get_all(header::CONNECTION).iter();
    let named = named.filter_map(|value| value.to_str().ok());
    let named = named.flat_map(|value| value.split(','));
    let named: Vec<_> = named.map(|name| name.trim().to_owned()).collect();
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

#[test]
fn headers_of_one_hop_are_removed() {
    let pairs = [
        ("connection", "close, X-Secret"),
        ("x-secret", "1"),
        ("transfer-encoding", "chunked"),
        ("content-length", "5"),
        ("accept", "*/*"),
    ];
    let pairs = pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    let mut headers = HeaderMap::from_iter(pairs);
    strip(&mut headers);
    assert_eq!(Vec::from_iter(headers.keys()), ["accept"]);
}
