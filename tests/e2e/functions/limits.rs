use std::io::{BufRead, Read};

use runxc_tests::{FunctionHost, wait_until};

#[test]
fn limits_and_crashes_have_their_answers() {
    let mut host = FunctionHost::start(&[
        ("one", "max_instances = 1; queue = 1; max_body = '1k'"),
        ("two", "max_instances = 2"),
        ("slow", "timeout = '15s'"),
    ]);
    assert_eq!(host.get("/other").status, 404);

    let post = |header: &str, body: &str| {
        let mut client = host.connect().unwrap();
        client.send(&format!(
            "POST /one/length HTTP/1.1\r\n{header}\r\n\r\n{body}"
        ));
        client.answer()
    };
    let chunked = |length| format!("{length:x}\r\n{}\r\n0\r\n\r\n", "x".repeat(length));
    assert_eq!(post("Content-Length: 1024", &"x".repeat(1024)).body, "1024");
    assert_eq!(
        post("Transfer-Encoding: chunked", &chunked(1024)).body,
        "1024"
    );
    assert_eq!(post("Content-Length: 1025", "").status, 413);
    assert_eq!(
        post("Transfer-Encoding: chunked", &chunked(1025)).status,
        413
    );

    let begin = |host: &FunctionHost, path: &str| {
        let mut client = host.connect().unwrap();
        client.send(&format!("GET {path} HTTP/1.1\r\n\r\n"));
        client
    };
    let (mut late, mut stream) = (
        begin(&host, "/slow/sleep/999"),
        begin(&host, "/slow/stream"),
    );
    let busy = begin(&host, "/one/sleep/998");
    host.process.wait_for("sleeping 998");
    let mut queued = begin(&host, "/one/echo/queued");
    wait_until("the queue", || {
        host.metric("queued{function=\"one\"") == 1.0
    });
    assert_eq!(host.get("/one/echo/more").status, 429);
    drop(busy);
    assert_eq!(queued.answer().body, "queued");

    let mut bystander = begin(&host, "/two/sleep/5");
    host.process.wait_for("sleeping 5");
    assert_eq!(host.get("/two/crash").status, 502);
    assert_eq!(bystander.answer().status, 200);
    assert_eq!(host.ok("/two/echo/again"), "again");
    assert_eq!(
        host.metric("requests_total{function=\"two\",code=\"502\""),
        1.0
    );

    assert_eq!(late.answer().status, 504);
    assert_eq!(stream.answer().status, 200);
    let (mut size, mut rest) = (String::new(), String::new());
    stream.0.read_line(&mut size).unwrap();
    stream.0.read_to_string(&mut rest).unwrap();
    assert_eq!(rest, "first\n\r\n", "it is streamed, and then broken off");
}
