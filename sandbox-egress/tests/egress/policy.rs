use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::fixture::{Net, connect, read_head, read_rest, rules, send, status};

#[tokio::test]
async fn an_unlisted_host_is_refused_before_it_is_resolved() {
    let net = Net::new().await;
    let proxy = net.proxy("a.test *.b.test c.test:8443");
    let denied = proxy.watch_denied();
    for target in
        ["x.test:443", "X.test.:443", "xa.test:443", "a.test.evil:443", "xb.test:443", "c.test:22", "[::1]:81"]
    {
        assert_eq!(status(&proxy, &connect(target)).await, 403, "{target}");
    }
    let answer = read_rest(send(&proxy, "GET http://y.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n").await).await;
    assert!(answer.ends_with("y.test is refused: it is not on the allow-list\n"), "{answer}");
    assert_eq!(denied.hosts(), ["x.test", "xa.test", "a.test.evil", "xb.test", "c.test:22", "[::1]:81", "y.test"]);
    assert!(net.lookups.lock().unwrap().is_empty() && net.dialled().is_empty());

    for target in ["A.test.:443", "deep.er.b.test:443", "c.test:8443"] {
        net.tunnel(&proxy, target).await;
    }
    assert!(proxy.watch_denied().hosts().is_empty());
}

#[tokio::test]
async fn a_private_address_needs_an_opt_in_for_that_host() {
    let net = Net::new().await;
    let proxy = net.proxy("inner.test +other.test");
    let denied = proxy.watch_denied();
    let answer = read_rest(send(&proxy, &connect("inner.test:443")).await).await;
    assert!(answer.contains("10.0.0.5 is a private"), "{answer}");
    assert_eq!((denied.hosts(), net.dialled()), (vec!["inner.test".to_owned()], vec![]));

    proxy.set_rules(rules("+inner.test"));
    net.tunnel(&proxy, "inner.test:443").await;
    assert_eq!(net.dialled(), ["10.0.0.5:443"]);
}

#[tokio::test]
async fn no_rule_reaches_a_metadata_address() {
    let net = Net::new().await;
    let proxy = net.proxy("+metadata.test +*.google.internal");
    assert_eq!(status(&proxy, &connect("metadata.test:80")).await, 403);
    assert_eq!(status(&proxy, &connect("metadata.google.internal:80")).await, 403);
    assert!(net.dialled().is_empty());
}

#[tokio::test]
async fn only_the_checked_address_is_dialled() {
    let net = Net::new().await;
    let proxy = net.proxy("mixed.test rebind.test");
    net.tunnel(&proxy, "mixed.test:443").await;
    net.tunnel(&proxy, "rebind.test:443").await;
    assert_eq!(status(&proxy, &connect("rebind.test:443")).await, 403);
    let mut dialled = net.dialled();
    dialled.dedup();
    assert_eq!(dialled, ["11.0.0.2:443", "11.0.0.1:443"]);
}

#[tokio::test]
async fn narrowing_closes_only_the_connections_that_lost_their_rule() {
    let net = Net::new().await;
    let proxy = net.proxy("+a.test b.test +inner.test");
    let (mut kept, mut kept_server) = net.tunnel(&proxy, "a.test:443").await;
    let lost = [net.tunnel(&proxy, "b.test:443").await, net.tunnel(&proxy, "inner.test:443").await];

    proxy.set_rules(rules("a.test inner.test"));
    for (mut client, server) in lost {
        client.write_all(b"late").await.ok();
        assert_eq!((read_rest(client).await, read_rest(server).await), (String::new(), String::new()));
    }
    kept.write_u8(7).await.unwrap();
    assert_eq!(kept_server.read_u8().await.unwrap(), 7);
    assert_eq!(status(&proxy, &connect("b.test:443")).await, 403);
}

#[tokio::test]
async fn narrowing_stops_a_connection_that_is_being_made() {
    let net = Net::new().await;
    let proxy = net.proxy("silent.test");
    let mut client = send(&proxy, &connect("silent.test:443")).await;
    while net.dialled().is_empty() {
        tokio::task::yield_now().await;
    }
    proxy.set_rules(Vec::new());
    assert!(read_head(&mut client).await.starts_with("HTTP/1.1 403"));
}

#[tokio::test]
async fn the_record_of_refusals_is_bounded() {
    let proxy = Net::new().await.proxy("");
    let denied = proxy.watch_denied();
    for number in 0..100 {
        assert_eq!(status(&proxy, &connect(&format!("h{number}.test:443"))).await, 403);
    }
    assert_eq!(denied.hosts().len(), 64);
}

#[tokio::test]
async fn the_loopback_listener_wants_its_own_credential() {
    use base64::prelude::{BASE64_STANDARD, Engine};

    let net = Net::new().await;
    let proxy = net.proxy("a.test");
    let (listener, other) = (proxy.listen().await.unwrap(), proxy.listen().await.unwrap());
    let header = |url: String| {
        let userinfo = url.trim_start_matches("http://").split('@').next().unwrap().to_owned();
        format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(userinfo))
    };
    let port = listener.port();
    let ask = async |header: &str| {
        let mut client = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        client.write_all(format!("CONNECT a.test:443 HTTP/1.1\r\n{header}\r\n").as_bytes()).await.unwrap();
        (read_head(&mut client).await, client)
    };
    for wrong in ["", "Proxy-Authorization: Basic \r\n", &header(other.url())] {
        assert!(ask(wrong).await.0.starts_with("HTTP/1.1 407"));
    }
    assert!(net.lookups.lock().unwrap().is_empty());
    let (head, client) = ask(&header(listener.url())).await;
    assert!(head.starts_with("HTTP/1.1 200"));
    assert_eq!(format!("{listener:?}"), format!("Listener {{ port: {port}, .. }}"));

    drop(listener);
    assert_eq!(read_rest(client).await, "");
}

#[tokio::test]
async fn a_listed_loopback_name_goes_through_the_proxy() {
    let net = Net::new().await;
    let variable = |hosts: &str, name: &str| {
        net.proxy(hosts).environment("http://p:1").into_iter().find(|(key, _)| key == name).unwrap().1
    };
    assert_eq!(variable("a.test", "https_proxy"), "http://p:1");
    assert_eq!(variable("a.test", "NO_PROXY"), "localhost,127.0.0.1,::1");
    assert_eq!(variable("+127.0.0.1:8080", "no_proxy"), "localhost,::1");
}
