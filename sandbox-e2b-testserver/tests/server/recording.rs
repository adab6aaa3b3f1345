//! Reads a file of recorded replies, and compares ours with them one after another.

use std::collections::VecDeque;

use base64::prelude::*;
use serde_json::{Value, json};

/// The lines that have not been compared yet.
pub(crate) struct Recording(VecDeque<&'static str>);

/// The frames of a stream: flag and payload.
pub(crate) type Frames = Vec<(u8, Value)>;

impl Recording {
    pub(crate) fn new(text: &'static str) -> Self {
        Self(text.lines().collect())
    }

    pub(crate) fn peek(&self) -> Option<&'static str> {
        self.0.front().copied()
    }

    /// Takes a line that records an observation and no reply.
    pub(crate) fn note(&mut self, observed: &str) {
        assert_eq!(self.0.pop_front().unwrap().trim(), observed);
    }

    /// Compares with a line of the form `LABEL -> STATUS [TYPE] b'BODY'`, but for the fields named in `varying`.
    pub(crate) async fn reply(&mut self, response: reqwest::Response, varying: &[&str]) {
        let line = self.0.pop_front().unwrap();
        let (head, body) = line.split_once(" -> ").unwrap().1.split_once(" b'").unwrap();
        let (status, content_type) = head.split_once(' ').unwrap_or((head, ""));
        assert_eq!(response.status().as_str(), status, "{line}");
        if !content_type.trim().is_empty() {
            let ours = response.headers().get("content-type").map_or("None", |value| value.to_str().unwrap());
            assert_eq!(ours, content_type.trim(), "{line}");
        }
        let body = body.strip_suffix('\'').unwrap().replace("\\'", "'").replace("\\\\", "\\").replace("}\\n", "}");
        let theirs = comparable(&body.replace("\\xe2\\x80\\x94", "\u{2014}"), varying);
        assert_eq!(comparable(&response.text().await.unwrap(), varying), theirs, "{line}");
    }

    /// Compares with a recorded stream, but for the kinds of event named in `varying`.
    pub(crate) fn stream(&mut self, label: &str, ours: Frames, varying: &[&str]) {
        self.note(&format!("{label} HTTP 200"));
        let mut theirs = Frames::new();
        while let Some(line) = self.0.pop_front_if(|line| line.starts_with("   ")) {
            let [_, flag, payload] = line.trim().splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
            theirs.push((flag.parse().unwrap(), comparable(payload, &[])));
        }
        let ours = ours.into_iter().map(|(flag, payload)| (flag, comparable(&payload.to_string(), &[]))).collect();
        assert_eq!(summary(ours, varying), summary(theirs, varying), "{label}");
    }
}

fn comparable(text: &str, varying: &[&str]) -> Value {
    fn blank(value: &mut Value, varying: &[&str]) {
        match value {
            Value::Object(fields) => fields.iter_mut().for_each(|(name, field)| {
                if name == "pid" || varying.contains(&name.as_str()) {
                    *field = Value::Null
                } else {
                    blank(field, varying)
                }
            }),
            Value::Array(items) => items.iter_mut().for_each(|item| blank(item, varying)),
            Value::String(text) if text.starts_with("process with pid") => text.retain(|c| !c.is_ascii_digit()),
            _ => {}
        }
    }
    let mut value = serde_json::from_str(text).unwrap_or_else(|_| text.into());
    blank(&mut value, varying);
    value
}

/// A stream without its chunk boundaries, the order between its outputs and its number of keepalives.
fn summary(frames: Frames, varying: &[&str]) -> Value {
    let mut summary = json!({});
    for (flag, payload) in frames {
        let Some((kind, event)) = payload["event"].as_object().and_then(|event| event.iter().next()) else {
            summary["trailer"] = json!([flag, payload]);
            continue;
        };
        if kind == "data" {
            let (name, data) = event.as_object().unwrap().iter().next().unwrap();
            let text = String::from_utf8(BASE64_STANDARD.decode(data.as_str().unwrap()).unwrap()).unwrap();
            summary[name] = (summary[name].as_str().unwrap_or("").to_owned() + &text).into();
        } else {
            summary[kind] = event.clone();
        }
    }
    summary.as_object_mut().unwrap().retain(|kind, _| !varying.contains(&kind.as_str()));
    summary
}
