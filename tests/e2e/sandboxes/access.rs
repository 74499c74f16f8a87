//! Who may use the API, a sandbox and its ports.

use std::io::BufReader;

use runxc_tests::{Client, Run, Sandbox, SandboxHost, json};

#[test]
fn the_api_needs_its_key_and_a_sandbox_its_own_token() {
    let host = SandboxHost::start("", "command = ['/programs/function']; ready = '/echo/up'");
    let listeners = host.network.command("ss").args(["-Hltn"]).run().ok();
    assert!(
        listeners.lines().count() == 1 && listeners.contains("127.0.0.1:3000"),
        "{listeners}"
    );
    let send = |request, headers: &str| host.send(request, headers, &[]).unwrap();
    for headers in ["", "X-API-Key: wrong\r\n"] {
        send("POST /v2/sandboxes", headers).fails_with(401, "X-API-Key");
    }
    let once = format!("X-API-Key: {}\r\nIdempotency-Key: a\r\n", SandboxHost::KEY);
    let [public, again] =
        [(); 2].map(|()| Sandbox::of(&send("POST /v2/sandboxes", &once).json(201)));
    assert_eq!(public.id, again.id);
    let private = host
        .control(
            "POST /v2/sandboxes",
            json!({"network": {"allowPublicTraffic": false}}),
        )
        .json(201);
    let (token, private) = (
        private["trafficAccessToken"].as_str().unwrap(),
        Sandbox::of(&private),
    );

    let impostor = Sandbox {
        id: private.id.clone(),
        token: public.token.clone(),
    };
    assert!(
        host.try_sh(&impostor, "true")
            .unwrap_err()
            .contains("unauthenticated")
    );
    send(
        "GET /files?path=/etc/passwd&signature=v1_x",
        &impostor.headers(),
    )
    .text(401);
    send("GET /files?path=/etc/passwd&signature=v1_x", "").text(401);
    send(
        "GET /v2/sandboxes",
        &format!("X-API-Key: {}\r\n", public.token),
    )
    .text(401);

    let port = |sandbox: &Sandbox, port| format!("Host: {port}-{}.example.test\r\n", sandbox.id);
    assert_eq!(send("GET /echo/hi", &port(&public, 8080)).text(200), "hi");
    send("GET /", &port(&public, 81)).fails_with(502, "port is not open");
    Client(BufReader::new(host.connect().unwrap())).use_websocket("/socket", &port(&public, 8080));
    send("GET /echo/hi", &port(&private, 8080)).text(403);
    let headers = port(&private, 8080) + &format!("E2b-Traffic-Access-Token: {token}\r\n");
    assert_eq!(send("GET /echo/hi", &headers).text(200), "hi");
}
