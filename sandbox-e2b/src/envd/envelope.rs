//! The framing of Connect streams, and the events of envd inside it. All of it comes from the sandbox.

use base64::prelude::*;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use sandbox_core::{Error, ErrorKind, Result, wrapper::Raw};
use serde::Deserialize;

/// envd sends at most 32 KiB of output in a frame.
pub const MAX_FRAME: usize = 4 << 20;
const HEADER: usize = 5;
const MESSAGE: u8 = 0;
const END_OF_STREAM: u8 = 2;

/// One frame of a process's stream.
#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    /// The process runs under this pid.
    Start(u32),
    /// Output, or the process's end.
    Event(Raw),
    /// A keepalive, or an event that a later envd added.
    Other,
    /// The stream is over, with Connect's error code and message if it failed.
    Trailer(Option<(String, String)>),
}

/// Turns bytes, cut anywhere, into frames. It holds at most one frame and one chunk.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: BytesMut,
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    event: Option<Event<'a>>,
    error: Option<Failure>,
}

#[derive(Deserialize)]
struct Event<'a> {
    start: Option<Start>,
    #[serde(borrow)]
    data: Option<Data<'a>>,
    end: Option<End>,
}

#[derive(Deserialize)]
struct Start {
    pid: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Data<'a> {
    #[serde(borrow, alias = "pty")]
    stdout: std::borrow::Cow<'a, str>,
    #[serde(borrow)]
    stderr: std::borrow::Cow<'a, str>,
}

/// Zero and false are left out, so success has no `exitCode` and a signal no `exited`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct End {
    exit_code: i32,
    exited: bool,
    status: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Failure {
    code: String,
    message: String,
}

/// What Go calls signals 1 to 15.
const SIGNALS: &str = "hangup,interrupt,quit,illegal instruction,trace/breakpoint trap,aborted,bus error,\
                       floating point exception,killed,user defined signal 1,segmentation fault,\
                       user defined signal 2,broken pipe,alarm clock,terminated";

impl End {
    /// An end that says neither how the process exited nor what killed it is never taken for success.
    fn code(&self) -> Result<i32> {
        let signal = self.status.strip_prefix("signal: ").map(|name| name.trim_end_matches(" (core dumped)"));
        match signal.and_then(|name| SIGNALS.split(',').position(|known| known == name)) {
            _ if self.exited && (0..=255).contains(&self.exit_code) => Ok(self.exit_code),
            Some(index) => Ok(129 + index as i32),
            None => Err(Error::new(ErrorKind::Lost, "the command ended and envd did not say how; check the sandbox")),
        }
    }
}

fn malformed(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the sandbox sent {what}; check that the gateway leads to envd"))
}

impl Decoder {
    /// Adds the next bytes of the stream.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The next frame, if all of it has come. After an error the stream is useless.
    pub fn next_frame(&mut self) -> Result<Option<Frame>> {
        let Some(mut header) = self.buffer.get(..HEADER) else { return Ok(None) };
        let (flag, length) = (header.get_u8(), header.get_u32() as usize);
        if flag != MESSAGE && flag != END_OF_STREAM {
            return Err(malformed("something other than a Connect stream"));
        } else if length > MAX_FRAME {
            return Err(malformed("a frame of over 4 MiB"));
        } else if self.buffer.len() < HEADER + length {
            return Ok(None);
        }
        let frame = self.buffer.split_to(HEADER + length);
        let message: Message =
            serde_json::from_slice(&frame[HEADER..]).map_err(|_| malformed("a frame that is not envd's JSON"))?;
        let decode = |text: &str| BASE64_STANDARD.decode(text).map(Bytes::from).map_err(|_| malformed("bad base64"));
        Ok(Some(match message.event {
            _ if flag == END_OF_STREAM => Frame::Trailer(message.error.map(|error| (error.code, error.message))),
            Some(Event { start: Some(start), .. }) => Frame::Start(start.pid),
            Some(Event { data: Some(data), .. }) if data.stderr.is_empty() => {
                Frame::Event(Raw::Stdout(decode(&data.stdout)?))
            }
            Some(Event { data: Some(data), .. }) => Frame::Event(Raw::Stderr(decode(&data.stderr)?)),
            Some(Event { end: Some(end), .. }) => Frame::Event(Raw::End(end.code()?)),
            _ => Frame::Other,
        }))
    }
}

/// A streaming call's request is one frame too.
pub(crate) fn encode(payload: &str) -> Vec<u8> {
    let mut frame = Vec::with_capacity(HEADER + payload.len());
    frame.put_u8(MESSAGE);
    frame.put_u32(payload.len() as u32);
    frame.put_slice(payload.as_bytes());
    frame
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<Frame>> {
        let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
        for chunk in chunks {
            decoder.feed(chunk);
            while let Some(frame) = decoder.next_frame()? {
                frames.push(frame);
            }
        }
        Ok(frames)
    }

    fn sample() -> Vec<u8> {
        let events = [
            r#"{"start":{"pid":52}}"#,
            r#"{"data":{"stdout":"aGkK"}}"#,
            r#"{"data":{"stderr":"ZQo="}}"#,
            r#"{"data":{"pty":"\/w=="}}"#,
            r#"{"keepalive":{}}"#,
            r#"{"end":{"exited":true, "status":"exit status 0"}}"#,
            r#"{"end":{"exitCode":3,"exited":true,"status":"exit status 3","error":"exit status 3"}}"#,
            r#"{"end":{"exitCode":-1,"status":"signal: killed","error":"signal: killed"}}"#,
        ];
        let mut bytes = events.map(|event| encode(&format!(r#"{{"event":{event}}}"#))).concat();
        bytes.extend(b"\x02\0\0\0\x02{}");
        bytes
    }

    #[test]
    fn frames_are_the_same_wherever_the_stream_is_cut() {
        let expected = [
            Frame::Start(52),
            Frame::Event(Raw::Stdout("hi\n".into())),
            Frame::Event(Raw::Stderr("e\n".into())),
            Frame::Event(Raw::Stdout(vec![255].into())),
            Frame::Other,
            Frame::Event(Raw::End(0)),
            Frame::Event(Raw::End(3)),
            Frame::Event(Raw::End(137)),
            Frame::Trailer(None),
        ];
        let bytes = sample();
        for size in 1..=bytes.len() {
            assert_eq!(decode(bytes.chunks(size)).unwrap(), expected);
        }
    }

    #[test]
    fn an_end_without_a_status_is_not_success() {
        assert_eq!(decode([&encode(r#"{"event":{"end":{}}}"#)[..]]).unwrap_err().kind(), ErrorKind::Lost);
    }

    #[test]
    fn damaged_streams_give_frames_or_a_typed_error() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..3000 {
            let mut bytes = sample();
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
            let kind = decode([&bytes[..]]).err().map(|error| error.kind());
            assert!(matches!(kind, None | Some(ErrorKind::Protocol | ErrorKind::Lost)));
        }
    }
}
