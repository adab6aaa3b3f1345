//! Replays the recorded sessions with envd. Where the recording waited for a time, this waits for a file.

use reqwest::{Method, RequestBuilder, Response};
use sandbox_e2b_testserver::{API_KEY, Dialect, TestServer};
use serde_json::{Value, json};

use crate::recording::{Frames, Recording};

struct Envd {
    server: TestServer,
    client: reqwest::Client,
    sandbox: Value,
}

struct Stream {
    response: Response,
    buffer: Vec<u8>,
}

impl Stream {
    async fn next(&mut self) -> Option<(u8, Value)> {
        loop {
            if let [flag, a, b, c, d, rest @ ..] = &self.buffer[..]
                && let Some(payload) = rest.get(..u32::from_be_bytes([*a, *b, *c, *d]) as usize)
            {
                let (frame, length) = ((*flag, serde_json::from_slice(payload).unwrap()), payload.len());
                self.buffer.drain(..5 + length);
                return Some(frame);
            }
            self.buffer.extend(self.response.chunk().await.unwrap()?);
        }
    }

    async fn rest(mut self) -> Frames {
        let mut frames = Frames::new();
        while let Some(frame) = self.next().await {
            frames.push(frame);
        }
        frames
    }
}

fn bash(script: &str) -> Value {
    json!({"process": {"cmd": "/bin/bash", "args": ["-c", script], "cwd": "/mnt"}, "stdin": false})
}

fn until(condition: &str) -> String {
    format!("until {condition}; do sleep .02; done")
}

async fn open(request: RequestBuilder, message: &Value) -> Stream {
    let payload = message.to_string();
    let body = [&[0][..], &(payload.len() as u32).to_be_bytes(), payload.as_bytes()].concat();
    let response = request.header("content-type", "application/connect+json").body(body).send().await.unwrap();
    assert_eq!(response.status(), 200);
    Stream { response, buffer: Vec::new() }
}

impl Envd {
    async fn new(dialect: Dialect) -> Self {
        let (server, client) = (TestServer::start(dialect), crate::client());
        let create = client.post(server.api_url() + "/sandboxes").header("x-api-key", API_KEY);
        let created =
            create.json(&json!({"templateID": "base", "secure": true, "timeout": 3000})).send().await.unwrap();
        let sandbox: Value = created.json().await.unwrap();
        assert!(sandbox["sandboxID"].is_string(), "{sandbox}");
        Self { server, client, sandbox }
    }

    fn anonymous(&self, method: Method, path: &str) -> RequestBuilder {
        let host = format!("49983-{}.example.test", self.sandbox["sandboxID"].as_str().unwrap());
        self.client.request(method, format!("{}/{path}", self.server.proxy_url())).header("host", host)
    }

    fn request(&self, method: Method, path: &str, user: &str) -> RequestBuilder {
        let token = self.sandbox["envdAccessToken"].as_str().unwrap_or("");
        self.anonymous(method, path).header("x-access-token", token).basic_auth(user, Some(""))
    }

    fn process(&self, method: &str) -> RequestBuilder {
        self.request(Method::POST, &format!("process.Process/{method}"), "root")
    }

    async fn call(&self, method: &str, pid: &Value, mut body: Value) -> Response {
        body["process"]["pid"] = pid.clone();
        self.process(method).json(&body).send().await.unwrap()
    }

    async fn start(&self, message: &Value) -> (Value, Stream) {
        let mut stream = open(self.process("Start"), message).await;
        (stream.next().await.unwrap().1["event"]["start"]["pid"].clone(), stream)
    }

    async fn run(&self, message: &Value) -> Frames {
        open(self.process("Start"), message).await.rest().await
    }

    async fn must(&self, script: &str) {
        let frames = self.run(&bash(&format!("exec timeout 120 bash -c '{script}'"))).await;
        assert_eq!(frames[frames.len() - 2].1["event"]["end"]["status"], "exit status 0", "{script}");
    }

    async fn endings(&self, wire: &mut Recording) {
        wire.stream("exit0", self.run(&bash("echo hi; echo e >&2")).await, &[]);
        wire.stream("exit3", self.run(&bash("exit 3")).await, &[]);
        wire.stream("missing cmd", self.run(&json!({"process": {"cmd": "nope"}})).await, &[]);
        wire.stream("bad cwd", self.run(&json!({"process": {"cmd": "true", "cwd": "/nope"}})).await, &[]);

        let family = bash("sleep 900 >/dev/null 2>&1 & echo $! >child; echo $$ >shell; wait");
        // On a busy machine the deadline can come before the shell has a child, and then it is tried again.
        let frames = loop {
            self.must("rm -f shell child").await;
            let frames = open(self.process("Start").header("connect-timeout-ms", 500), &family).await.rest().await;
            if self.run(&bash("cat shell 2>/dev/null")).await.len() == 4 && frames.len() == 2 {
                break frames;
            }
        };
        wire.stream("timeout", frames, &[]);
        self.must(&format!("{}; rm shell; kill $(cat child)", until("! kill -0 $(cat shell)"))).await;
        wire.note("child alive True shell alive False");

        let kill = json!({"signal": "SIGNAL_SIGKILL"});
        let (pid, stream) = self.start(&family).await;
        self.must(&until("test -s shell")).await;
        wire.reply(self.call("SendSignal", &pid, kill.clone()).await, &[]).await;
        wire.stream("kill", stream.rest().await, &[]);
        self.must("kill $(cat child)").await;
        wire.note("child alive True");
        let late = open(self.process("Connect"), &json!({"process": {"pid": pid}})).await;
        wire.stream("connect after exit", late.rest().await, &[]);
        wire.reply(self.call("SendSignal", &pid, kill).await, &[]).await;

        let (pid, stream) =
            self.start(&bash(&format!("trap 'echo bye; exit 7' TERM; >armed; {}", until("false")))).await;
        self.must(&until("test -e armed")).await;
        wire.reply(self.call("SendSignal", &pid, json!({"signal": "SIGNAL_SIGTERM"})).await, &[]).await;
        // The real one sometimes loses what is written after a signal.
        wire.stream("term trap", stream.rest().await, &["stdout"]);

        let held =
            self.run(&bash("(while kill -0 $$ 2>/dev/null; do sleep .02; done; sleep .2; >late) & echo x")).await;
        wire.stream("bg holds pipe", held, &[]);
        self.must("test -e late").await;
    }

    async fn attachments(&self, wire: &mut Recording) {
        let (pid, stream) = self.start(&bash(&format!("echo lost; {}; echo seen", until("test -e go")))).await;
        let mut stream = stream;
        stream.next().await;
        drop(stream);
        wire.reply(self.process("List").json(&json!({})).send().await.unwrap(), &["args"]).await;
        let again = open(self.process("Connect"), &json!({"process": {"pid": pid}})).await;
        self.must(">go").await;
        wire.stream("reconnect", again.rest().await, &[]);
        wire.reply(self.process("List").json(&json!({})).send().await.unwrap(), &[]).await;

        let (pid, cat) = self.start(&json!({"process": {"cmd": "cat"}})).await;
        wire.reply(self.call("SendInput", &pid, json!({"input": {"stdin": "YWJj"}})).await, &[]).await;
        wire.reply(self.call("SendSignal", &pid, json!({"signal": 2})).await, &[]).await;
        wire.reply(self.call("CloseStdin", &pid, json!({})).await, &[]).await;
        wire.stream("cat", cat.rest().await, &[]);

        let request = self.process("Start").header("keepalive-ping-interval", 1);
        let mut quiet = open(request, &bash(&until("test -e pinged"))).await;
        let pid = quiet.next().await.unwrap().1["event"]["start"]["pid"].clone();
        wire.reply(self.call("SendInput", &pid, json!({"input": {"stdin": "YQ=="}})).await, &[]).await;
        let ping = quiet.next().await.unwrap();
        self.must(">pinged").await;
        wire.stream("keepalive", [vec![ping], quiet.rest().await].concat(), &[]);

        let mut terminal = bash("read x; stty size");
        terminal["pty"] = json!({"size": {"cols": 80, "rows": 24}});
        let (pid, terminal) = self.start(&terminal).await;
        wire.reply(self.call("Update", &pid, json!({"pty": {"size": {"cols": 100, "rows": 30}}})).await, &[]).await;
        wire.reply(self.call("CloseStdin", &pid, json!({})).await, &[]).await;
        wire.reply(self.call("SendInput", &pid, json!({"input": {"pty": "Cg=="}})).await, &[]).await;
        wire.stream("pty", terminal.rest().await, &[]);

        wire.stream("pgid", self.run(&bash("test $(ps -o pgid= $$) = $(ps -o pgid= 1)")).await, &["stdout"]);
        for tag in ["a", "b", "c", "d"] {
            self.start(&json!({"process": {"cmd": "cat"}, "tag": tag})).await;
        }
        let by_tag = self.process("CloseStdin").json(&json!({"process": {"tag": "c"}})).send().await.unwrap();
        assert_eq!(by_tag.status(), 404);
        wire.note("tag lookups ok of 40: 0");
        let as_nobody = self.request(Method::POST, "process.Process/Start", "nobody");
        wire.stream("user", open(as_nobody, &bash("whoami")).await.rest().await, &[]);
    }

    async fn files(&self, wire: &mut Recording) {
        let stat = self.request(Method::POST, "filesystem.Filesystem/Stat", "zz").json(&json!({"path": "/mnt"}));
        wire.reply(stat.send().await.unwrap(), &[]).await;
        wire.reply(self.process("Start").json(&bash("true")).send().await.unwrap(), &[]).await;
        self.must("printf rootonly >s; chmod 600 s; mkdir em; ln -s /mnt/d l; ln -s /nowher dangling").await;
        let files = |method, query: &str| self.request(method, &format!("files?path=/mnt{query}"), "");
        let upload = |query, kind, body| files(Method::POST, query).header("content-type", kind).body(body);
        let form = "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a\"\r\n\r\nhello\r\n--b--\r\n";
        for request in [
            upload("/d/a.txt&username=nobody", "multipart/form-data; boundary=b", form),
            upload("/d/e&username=root", "application/octet-stream", ""),
            upload("/d/e&username=root", "text/plain", "x"),
            files(Method::GET, "/d/a.txt").header("range", "bytes=1-2"),
            files(Method::GET, "/no"),
            files(Method::GET, ""),
            files(Method::GET, "/s&username=zz"),
            files(Method::GET, "/s&username=nobody"),
        ] {
            wire.reply(request.send().await.unwrap(), &[]).await;
        }
        self.replay_filesystem_calls(wire).await;
    }

    async fn replay_filesystem_calls(&self, wire: &mut Recording) {
        while let Some(line) = wire.peek().filter(|line| line.starts_with("filesystem.")) {
            let (path, body) = line.split(" -> ").next().unwrap().split_once(' ').unwrap();
            let request = self.request(Method::POST, path, "root").json(&serde_json::from_str::<Value>(body).unwrap());
            wire.reply(request.send().await.unwrap(), &["modifiedTime"]).await;
        }
    }
}

async fn replay(dialect: Dialect, recording: &'static str) {
    let wire = &mut Recording::new(recording);
    let envd = Envd::new(dialect).await;
    wire.reply(envd.anonymous(Method::GET, "health").send().await.unwrap(), &[]).await;
    envd.endings(wire).await;
    envd.attachments(wire).await;
    envd.files(wire).await;

    // The recording gave envd a token here. Only E2B's control plane does that.
    let envd = if dialect == Dialect::E2b { envd } else { Envd::new(Dialect::E2b).await };
    wire.note(wire.peek().filter(|line| line.starts_with("init token")).unwrap());
    for (method, path) in
        [(Method::POST, "process.Process/List"), (Method::GET, "files?path=/mnt/s"), (Method::GET, "health")]
    {
        wire.reply(envd.anonymous(method, path).send().await.unwrap(), &[]).await;
    }
    envd.replay_filesystem_calls(wire).await;

    let fatal =
        envd.process("Start").header("keepalive-ping-interval", 0).header("content-type", "application/connect+json");
    assert_eq!(fatal.send().await.unwrap().status(), 502);
    assert_eq!(envd.anonymous(Method::GET, "health").send().await.unwrap().status(), 502);
    assert_eq!(wire.peek(), Some("keepalive 0 HTTP 200"));
}

#[tokio::test]
#[ignore = "needs root"]
async fn envd_0_6_13_answers_as_recorded() {
    replay(Dialect::E2b, include_str!("wire/envd-0.6.13.txt")).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn envd_0_5_13_answers_as_recorded() {
    replay(Dialect::Cube, include_str!("wire/envd-0.5.13.txt")).await;
}
