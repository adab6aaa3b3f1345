use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use axum::{Json, Router};
use sandbox_http::{ChatModel, ModelConfig};
use serde_json::{Value, json};

use crate::fake::Fake;
use crate::server::{Accounts, Server, listen};

/// A chat endpoint that does what the description says, and otherwise answers with the description itself.
async fn chat(
    headers: HeaderMap,
    Json(request): Json<Value>,
) -> (StatusCode, [(&'static str, &'static str); 1], String) {
    assert_eq!((&request["model"], &request["messages"][0]["role"]), (&json!("small"), &json!("system")));
    assert_eq!(headers["authorization"], "Bearer hunter2");
    let (status, body) = match request["messages"][1]["content"].as_str().unwrap() {
        "refuse" => (401, json!({ "error": { "message": "bad key hunter2" } })),
        "overload" => (500, json!({ "error": { "message": "no capacity for hunter2" } })),
        "redirect" => (307, json!({})),
        "flood" => (200, json!("x".repeat(2 << 20))),
        "nothing" => (200, json!({ "choices": [] })),
        text => (200, json!({ "choices": [{ "message": { "content": text } }] })),
    };
    (status.try_into().unwrap(), [("location", "/v1/chat/completions")], body.to_string())
}

async fn start() -> Server {
    let address = listen(Router::new().route("/v1/chat/completions", post(chat))).await;
    let model = ChatModel::new(ModelConfig::new(format!("http://{address}/v1/"), "small").api_key("hunter2")).unwrap();
    assert!(!format!("{model:?}").contains("hunter2"));
    Server::start(Accounts::default().router().catalog(Fake::new().catalog().await).model(model)).await
}

#[tokio::test]
async fn an_overreaching_draft_is_clamped_and_not_saved() {
    let server = start().await;
    let reply = json!({
        "id": "pdf", "name": "PDF", "base": "python", "packages": ["poppler-utils", "a;b"], "workload": "builds",
        "memory": "900g", "docker_socket": true, "dockerfile_override": "FROM a", "reasons": "It reads PDFs.",
    });
    let (status, body) = server.write("POST", "/builder", json!({ "description": reply.to_string() })).await;
    let draft = &body["draft"];
    assert_eq!((status, &draft["memory"], &draft["packages"]), (200, &json!("8g"), &json!(["poppler-utils"])));
    assert!(draft["docker_socket"].is_null() && draft["dockerfile_override"].is_null());
    assert_eq!(server.read("").await["profiles"].as_array().unwrap().len(), 4);
    assert_eq!(server.write("POST", "", draft.clone()).await.0, 201);
}

#[tokio::test]
async fn a_bad_reply_is_an_error_that_keeps_the_key_secret() {
    let server = start().await;
    for (description, expected) in [
        ("refuse", "api_key"),
        ("overload", "no capacity"),
        ("redirect", "status 307"),
        ("flood", "1 MiB"),
        ("nothing", "no message"),
        ("Sure, here you are!", "model"),
    ] {
        let (status, body) = server.write("POST", "/builder", json!({ "description": description })).await;
        let message = body["error"]["message"].as_str().unwrap();
        assert!(status == 502 && message.contains(expected) && !message.contains("hunter2"), "{status}: {message}");
    }
    assert_eq!(server.write("POST", "/builder", json!({ "description": " " })).await.0, 422);
}

#[tokio::test]
async fn with_no_model_it_says_so() {
    let server = Server::start(Accounts::default().router().catalog(Fake::new().catalog().await)).await;
    let (status, body) = server.write("POST", "/builder", json!({ "description": "anything" })).await;
    assert_eq!((status, &body["error"]["kind"]), (409, &json!("no_model")));
}
