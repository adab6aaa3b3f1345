use serde_json::{Value, json};

use crate::fake::Fake;
use crate::server::{Accounts, Server};

async fn start() -> Server {
    Server::start(Accounts::default().router().catalog(Fake::new().catalog().await)).await
}

#[tokio::test]
async fn a_profile_is_created_changed_and_deleted() {
    let server = start().await;
    let form = json!({ "id": "tools", "base": "node", "packages": ["make"] });
    let (status, mut profile) = server.write("POST", "", form.clone()).await;
    assert_eq!((status, &profile["available"], &profile["state"]), (201, &json!(false), &json!("not_built")));
    assert_eq!(server.write("POST", "", form).await.0, 409);
    assert!(server.read("").await["profiles"].as_array().unwrap().contains(&profile));

    profile["memory"] = "1G".into();
    assert_eq!(server.write("PUT", "/tools", profile.clone()).await.1["memory"], "1g");
    assert_eq!(server.write("PUT", "/tools", profile.clone()).await.0, 409, "the revision is stale now");
    assert_eq!(server.write("DELETE", &format!("/tools?revision={}", profile["revision"]), json!({})).await.0, 409);
    assert_eq!(server.write("DELETE", "/tools", json!({})).await.0, 204);
    assert_eq!(server.write("DELETE", "/tools", json!({})).await.0, 404);

    let events = server.read("/audit?limit=3").await;
    let kinds: Vec<_> = events["events"].as_array().unwrap().iter().map(|event| &event["kind"]).collect();
    assert_eq!(kinds, ["sandbox.profile.deleted", "sandbox.profile.updated", "sandbox.profile.created"]);
    assert_eq!(events["events"][0]["actor"], "writer");
}

#[tokio::test]
async fn a_built_in_profile_keeps_its_identity() {
    let server = start().await;
    assert_eq!(server.write("DELETE", "/node", json!({})).await.0, 409);
    assert_eq!(server.write("PUT", "/node", json!({ "packages": ["make"] })).await.0, 422);
    let mut node = server.read("/node").await;
    node["cpus"] = 0.5.into();
    assert_eq!(server.write("PUT", "/node", node).await.1["cpus"], "0.5");
}

#[tokio::test]
async fn a_refusal_names_each_field_and_line() {
    let server = start().await;
    let places = |(status, body): (u16, Value)| {
        assert_eq!(status, 422);
        let problems = body["error"]["problems"].as_array().unwrap().iter();
        Value::from_iter(problems.map(|problem| json!([problem["field"], problem["line"]])))
    };
    let form = json!({ "id": "a", "dockerfile_override": "FROM a\n\nADD b /b", "memory": "lots" });
    assert_eq!(
        places(server.write("POST", "", form.clone()).await),
        json!([["dockerfile_override", 3], ["memory", null]])
    );
    assert_eq!(places(server.write("POST", "/preview", form).await), json!([["dockerfile_override", 3]]));
    assert_eq!(
        places(server.write("POST", "", json!({ "id": "a", "image": "node:22" })).await),
        json!([["image", null]])
    );
    assert_eq!(places(server.write("PUT", "/node", json!({ "revision": "x" })).await), json!([["revision", null]]));

    let (_, preview) = server.write("POST", "/preview", json!({ "base": "python", "packages": ["make"] })).await;
    assert!(preview["dockerfile"].as_str().unwrap().contains(" make"));
}

#[tokio::test]
async fn a_profile_may_have_the_name_of_a_route() {
    let server = start().await;
    for id in ["preview", "builder", "audit"] {
        assert_eq!(server.write("POST", "", json!({ "id": id, "base": "node" })).await.0, 201);
        assert_eq!(server.write("PUT", &format!("/{id}"), json!({ "base": "python" })).await.0, 200);
        assert_eq!(server.read(&format!("/{id}/builds")).await["builds"], json!([]));
        assert_eq!(server.write("DELETE", &format!("/{id}"), json!({})).await.0, 204);
    }
}

#[tokio::test]
async fn the_audit_log_pages_both_ways() {
    let server = start().await;
    for number in 0..66 {
        server.write("POST", "", json!({ "id": format!("p{number}"), "base": "node" })).await;
    }
    let page = async |query| {
        let page = server.read(&format!("/audit?limit=2&{query}")).await;
        json!([
            Value::from_iter(page["events"].as_array().unwrap().iter().map(|event| event["sequence"].clone())),
            page["more"]
        ])
    };
    // The four built-in profiles come first.
    assert_eq!(page("").await, json!([[70, 69], true]));
    assert_eq!(page("before=2").await, json!([[1], false]));
    assert_eq!(page("after=0").await, json!([[1, 2], true]));
    assert_eq!(page("after=68").await, json!([[69, 70], false]));
    assert_eq!(page("after=18446744073709551615").await, json!([[], false]));
}
