use std::sync::Arc;

use reqwest::Response;
use serde_json::{Value, json};
use tokio::sync::Barrier;

use crate::fake::Fake;
use crate::server::{Accounts, PROFILES, Server};

async fn start(dockerfile: &str) -> (Fake, Server) {
    let fake = Fake::new();
    let server = Server::start(Accounts::default().router().catalog(fake.catalog().await)).await;
    assert_eq!(server.write("POST", "", json!({ "id": "own", "dockerfile_override": dockerfile })).await.0, 201);
    (fake, server)
}

async fn log(server: &Server, method: &str, rest: &str) -> Response {
    let response = server.request("writer", method, &format!("{PROFILES}{rest}")).send().await.unwrap();
    assert_eq!(response.headers()["content-type"], "application/x-ndjson");
    response
}

async fn steps(response: Response) -> Vec<Value> {
    let text = response.text().await.unwrap();
    text.lines().filter(|line| !line.is_empty()).map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn a_build_streams_its_log_and_survives_a_closed_connection() {
    let (fake, server) = start("FROM a").await;
    let mut response = log(&server, "POST", "/own/build").await;
    assert!(String::from_utf8_lossy(&response.chunk().await.unwrap().unwrap()).contains("begun"));
    drop(response);
    assert_eq!(server.read("/own").await["building"], true);

    let again = log(&server, "GET", "/own/build").await;
    fake.builds.add_permits(1);
    let steps = steps(again).await;
    let mut profile = server.read("/own").await;
    assert_eq!(steps[0], json!({ "type": "log", "text": "begun" }));
    assert_eq!(steps.last(), Some(&json!({ "type": "done", "image": profile["image"] })));
    assert_eq!((&profile["available"], &profile["building"]), (&json!(true), &json!(false)));
    assert_eq!(server.read("/own/builds").await["builds"][0]["image"], profile["image"]);

    profile["memory"] = "1g".into();
    assert_eq!(server.write("PUT", "/own", profile.clone()).await.1["image"], profile["image"]);
    let forged = json!({ "dockerfile_override": "FROM a", "image": format!("sha256:{}", "0".repeat(64)) });
    assert_eq!(server.write("PUT", "/own", forged).await.0, 422);
}

#[tokio::test]
async fn a_build_that_ends_during_a_listing_is_not_shown_as_over_and_unbuilt() {
    let (fake, server) = start("FROM a").await;
    let image = format!("registry.example.com/a@sha256:{}", "1".repeat(64));
    server.write("POST", "", json!({ "id": "outside", "image": image })).await;
    let build = log(&server, "POST", "/own/build").await;
    let barrier = Arc::new(Barrier::new(2));
    *fake.slow_check.lock().unwrap() = Some(barrier.clone());
    let finish = async {
        barrier.wait().await;
        fake.builds.add_permits(1);
        assert_eq!(steps(build).await.last().unwrap()["type"], "done");
        barrier.wait().await;
    };
    let (list, ()) = tokio::join!(server.read(""), finish);
    let own = list["profiles"].as_array().unwrap().iter().find(|profile| profile["id"] == "own").unwrap();
    assert!(own["building"] == true || own["available"] == true, "{own}");
}

#[tokio::test]
async fn builds_are_limited_and_can_be_stopped() {
    let (_fake, server) = start("FROM a").await;
    let first = log(&server, "POST", "/own/build").await;
    assert_eq!(server.write("POST", "/own/build", json!({})).await.0, 409);
    let _second = log(&server, "POST", "/node/build").await;
    assert_eq!(server.write("POST", "/python/build", json!({})).await.0, 429);

    assert_eq!(server.write("DELETE", "/own/build", json!({})).await.0, 204);
    assert_eq!(steps(first).await.last().unwrap()["error"]["kind"], "cancelled");
    assert_eq!(server.write("DELETE", "/own/build", json!({})).await.0, 404);
    log(&server, "POST", "/python/build").await;
}

#[tokio::test]
async fn a_flood_is_cut_and_a_failure_ends_the_log() {
    let (fake, server) = start("FROM a\nRUN flood; false").await;
    fake.builds.add_permits(1);
    steps(log(&server, "POST", "/own/build").await).await;
    let steps = steps(log(&server, "GET", "/own/build").await).await;
    assert!(steps[0]["text"].as_str().unwrap().ends_with("lines are no longer kept"));
    assert!(steps.len() < 130, "{}", steps.len());
    assert_eq!(steps.last().unwrap()["error"]["kind"], "build_failed");
}

#[tokio::test]
async fn only_an_external_image_is_pulled_and_only_a_recipe_built() {
    let (_fake, server) = start("FROM a").await;
    let image = format!("registry.example.com/a@sha256:{}", "1".repeat(64));
    server.write("POST", "", json!({ "id": "outside", "image": image })).await;
    assert_eq!(steps(log(&server, "POST", "/outside/pull").await).await[1], json!({ "type": "done", "image": image }));
    assert_eq!(server.write("POST", "/outside/build", json!({})).await.0, 422);
    assert_eq!(server.write("POST", "/own/pull", json!({})).await.0, 422);
    assert_eq!(server.write("POST", "/absent/build", json!({})).await.0, 404);
}
