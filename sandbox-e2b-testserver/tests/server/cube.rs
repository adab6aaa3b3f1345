//! Replays the recorded session with CubeAPI.

use sandbox_e2b_testserver::{API_KEY, Dialect, TestServer};
use serde_json::Value;

use crate::recording::Recording;

#[tokio::test]
#[ignore = "needs root"]
async fn cube_answers_as_recorded() {
    let server = TestServer::start(Dialect::Cube);
    let mut recording = Recording::new(include_str!("wire/cube-api.txt"));
    while let Some(line) = recording.peek() {
        let [method, path, body] = line.split(" -> ").next().unwrap().splitn(3, ' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let id = server.sandboxes().pop().map(|sandbox| sandbox.id).unwrap_or_default();
        let mut request =
            crate::client().request(method.parse().unwrap(), server.api_url() + &path.replace("abc", &id));
        if !line.contains("-> 401") {
            request = request.header("x-api-key", API_KEY);
        }
        if body != "None" {
            let body = body.replace("'t'", "'base'").replace('\'', "\"").replace("True", "true");
            let mut body: Value = serde_json::from_str(&body).unwrap();
            // The recording's stub scheduler gave a token unasked.
            if body["secure"] == true {
                body["network"]["allowPublicTraffic"] = false.into();
            }
            request = request.json(&body);
        }
        recording
            .reply(request.send().await.unwrap(), &["templateID", "sandboxID", "trafficAccessToken", "domain"])
            .await;
    }
}
