use sandbox_egress::parse_request;

#[test]
fn ambiguous_requests_are_refused() {
    let targets =
        ["a.test", "a.test:", "a.test:0", "a.test:+80", "a.test:65536", ":80", "a..test:80", "::1:80", "[x]:80"];
    let urls =
        ["/", "https://a.test/", "http://a.test@b.test/", "http://a.test\\@b/", "http://%61.test/", "http://é.test/"];
    let framings = [
        "Content-Length: 1\r\nContent-Length: 1",
        "Content-Length: +1",
        "Content-Length: 1\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: gzip",
        "A: b\r\n folded",
    ];
    let requests = (targets.iter().map(|target| format!("CONNECT {target} HTTP/1.1\r\n\r\n")))
        .chain(urls.iter().map(|url| format!("GET {url} HTTP/1.1\r\n\r\n")))
        .chain(framings.iter().map(|framing| format!("PUT http://a.test/ HTTP/1.1\r\n{framing}\r\n\r\n")))
        .chain(["\x05\x01\x00".to_owned(), "\x16\x03\x01".to_owned()]);
    for request in requests {
        assert_eq!(parse_request(request.as_bytes()).unwrap_err().status, 400, "{request:?}");
    }
}

#[test]
fn a_host_has_one_spelling() {
    for (target, host) in [("A.Test.", "a.test"), ("0x7f.1", "127.0.0.1"), ("[0:0::1]", "::1")] {
        let request = parse_request(format!("GET http://{target}?q HTTP/1.0\r\n\r\n").as_bytes()).unwrap().unwrap();
        assert_eq!((request.host.as_str(), request.port), (host, 80));
        assert!(request.forward.unwrap().head.starts_with(b"GET /?q HTTP/1.0\r\n"));
    }
}

#[test]
fn a_damaged_request_never_yields_an_odd_host_or_a_second_head() {
    let seed =
        b"POST http://a.test:80/p HTTP/1.1\r\nHost: a\r\nProxy-Authorization: Basic eA==\r\nContent-Length: 1\r\n\r\nx";
    let mut rng = fastrand::Rng::with_seed(7);
    let mut accepted = 0;
    for _ in 0..20_000 {
        let mut input = seed.to_vec();
        for _ in 0..rng.usize(1..4) {
            let (at, byte) = (rng.usize(..input.len()), *rng.choice(b"\r\n\0 :/@[].%0x\xc3\xa9").unwrap());
            input.splice(at..at + rng.usize(..2), [byte]);
        }
        let Ok(Some(request)) = parse_request(&input) else { continue };
        accepted += 1;
        assert!(request.host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte)));
        let head = request.forward.unwrap().head;
        assert_eq!(head.windows(4).position(|four| four == b"\r\n\r\n"), Some(head.len() - 4));
    }
    assert!(accepted > 1000, "{accepted}");
}
