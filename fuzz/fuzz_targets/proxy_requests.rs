//! What the proxy forwards is one request head, for the host that it judged.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(Some(request)) = sandbox_egress::parse_request(input) else { return };
    assert!(
        !request.host.is_empty()
            && request.host.bytes().all(|byte| byte.is_ascii_graphic() && !b"/@#?\\".contains(&byte))
    );
    assert_eq!(sandbox_egress::parse_request(&input[..request.length]).ok().flatten().as_ref(), Some(&request));
    let Some(forward) = request.forward else { return };
    let head = String::from_utf8_lossy(&forward.head).to_lowercase();
    let lines: Vec<&str> = head.strip_suffix("\r\n\r\n").unwrap().split("\r\n").collect();
    assert!(lines.iter().all(|line| !line.is_empty() && !line.contains(['\r', '\n', '\0'])));
    let count = |prefix: &str| lines[1..].iter().filter(|line| line.starts_with(prefix)).count();
    assert_eq!((count("host:"), count("proxy-authorization:")), (1, 0));
    assert!(count("content-length:") == 0 || count("transfer-encoding:") == 0);
});
