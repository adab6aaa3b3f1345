use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::{Net, connect, read_head, read_rest, rules, send, status};

#[tokio::test]
async fn a_tunnel_carries_every_byte_and_each_half_close() {
    let net = Net::new().await;
    let (client, server) = net.tunnel(&net.proxy("a.test"), "a.test:443").await;
    tokio::spawn(async move {
        let (mut from, mut to) = server.into_split();
        tokio::io::copy(&mut from, &mut to).await.unwrap();
        to.write_all(b"end").await.unwrap();
    });
    let mut data = vec![0; 8 << 20];
    fastrand::Rng::with_seed(1).fill(&mut data);
    let (mut from, mut to) = tokio::io::split(client);
    let mut echoed = Vec::new();
    let write = async { to.write_all(&data).await.and(to.shutdown().await) };
    tokio::try_join!(write, from.read_to_end(&mut echoed)).unwrap();
    assert!(echoed.strip_suffix(b"end") == Some(&data));
}

#[tokio::test]
async fn a_head_may_come_in_pieces_with_data_behind_it() {
    let net = Net::new().await;
    let mut client = send(&net.proxy("a.test"), "").await;
    for piece in ["CONN", "ECT a.test:443 HTTP/1.1\r", "\n\r", "\nhello"] {
        client.write_all(piece.as_bytes()).await.unwrap();
        tokio::task::yield_now().await;
    }
    client.shutdown().await.unwrap();
    assert_eq!(read_rest(net.accept().await).await, "hello");
}

#[tokio::test]
async fn plain_http_reaches_the_server_as_one_clean_request() {
    let net = Net::new().await;
    let request = "POST http://a.test/x?y HTTP/1.1\r\nHost: other.test\r\nProxy-Authorization: Basic c2VjcmV0\r\n\
                   Connection: keep-alive\r\nContent-Length: 2\r\n\r\nhiGET http://other.test/ HTTP/1.1\r\n\r\n";
    let mut client = send(&net.proxy("a.test"), request).await;
    client.shutdown().await.unwrap();
    let mut server = net.accept().await;
    let expected = "POST /x?y HTTP/1.1\r\nHost: a.test\r\nContent-Length: 2\r\nConnection: close\r\n\r\nhi";
    assert_eq!(read_rest(&mut server).await, expected);

    let interim = "HTTP/1.1 100 Continue\r\n\r\n";
    let answer = format!("{interim}HTTP/1.1 200 OK\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\nok");
    server.write_all(answer.as_bytes()).await.unwrap();
    drop(server);
    let expected = format!("{interim}HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok");
    assert_eq!(read_rest(client).await, expected);
}

#[tokio::test]
async fn a_chunked_body_ends_where_its_framing_says() {
    let net = Net::new().await;
    let proxy = net.proxy("a.test");
    for (body, expected) in [
        (
            "2;x=y\r\nhi\r\n0A\r\n0123456789\r\n0\r\n\r\nGET / HTTP/1.1\r\n\r\n",
            "2\r\nhi\r\na\r\n0123456789\r\n0\r\n\r\n",
        ),
        ("2\r\nhiXX0\r\n\r\n", "2\r\nhi"),
        ("zz\r\n", ""),
    ] {
        let request = format!("PUT http://a.test HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{body}");
        let mut client = send(&proxy, &request).await;
        client.shutdown().await.unwrap();
        let mut server = net.accept().await;
        assert!(read_head(&mut server).await.starts_with("PUT / HTTP/1.1\r\n"));
        assert_eq!(read_rest(server).await, expected);
    }
}

#[tokio::test]
async fn a_server_that_fails_is_not_reported_as_denied() {
    let net = Net::new().await;
    let proxy = net.proxy("a.test missing.test down.test");
    let denied = proxy.watch_denied();
    assert_eq!(status(&proxy, &connect("missing.test:443")).await, 502);
    assert_eq!(status(&proxy, &connect("down.test:443")).await, 502);
    for answer in [String::new(), "SSH-2.0\r\n\r\n".to_owned(), format!("HTTP/1.1 200 OK\r\nX: {}", "x".repeat(40_000))]
    {
        let mut client = send(&proxy, "GET http://a.test/ HTTP/1.1\r\n\r\n").await;
        let mut server = net.accept().await;
        server.write_all(answer.as_bytes()).await.unwrap();
        server.shutdown().await.ok();
        assert!(read_head(&mut client).await.starts_with("HTTP/1.1 502"));
    }
    assert!(denied.hosts().is_empty());
}

#[tokio::test]
async fn a_silent_address_does_not_hold_up_a_working_one() {
    let net = Net::new().await;
    net.tunnel(&net.proxy("patchy.test"), "patchy.test:443").await;
    assert_eq!(net.dialled()[..2], ["[2600::dead]:443", "11.0.0.99:443"]);
}

#[tokio::test(start_paused = true)]
async fn silence_on_either_side_times_out() {
    let proxy = Net::new().await.proxy("silent.test");
    assert_eq!(status(&proxy, "CONNECT sil").await, 408);
    assert_eq!(status(&proxy, &connect("silent.test:443")).await, 504);
}

#[tokio::test]
async fn connections_and_heads_are_bounded() {
    let net = Net::new().await;
    let proxy = net.builder(rules("a.test")).max_connections(2).build();
    let first = net.tunnel(&proxy, "a.test:443").await;
    let _second = net.tunnel(&proxy, "a.test:443").await;
    assert_eq!(status(&proxy, &connect("a.test:443")).await, 503);
    drop(first);
    while status(&proxy, &connect("a.test:443")).await != 200 {
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }

    let proxy = net.proxy("a.test");
    assert_eq!(status(&proxy, &format!("GET http://a.test/{}", "x".repeat(100_000))).await, 431);
    assert_eq!(status(&proxy, &format!("GET http://a.test/ HTTP/1.1\r\n{}\r\n", "A: b\r\n".repeat(129))).await, 431);
}
