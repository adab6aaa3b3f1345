//! A container's standard streams as one byte stream.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, BufReader, ReadBuf};

/// A connection that the daemon has handed over. `shutdown` closes the process's stdin.
pub(crate) type Upgraded = TokioIo<hyper::upgrade::Upgraded>;

const HEADER: usize = 8;
const STDOUT: u8 = 1;
const BUFFER: usize = 64 << 10;
const COMPLAINTS_KEPT: usize = 2048;

/// The start of what the process wrote to stderr, which explains why it did not start.
#[derive(Clone, Debug, Default)]
pub(crate) struct Complaints(Arc<Mutex<Vec<u8>>>);

impl Complaints {
    fn add(&self, bytes: &[u8]) {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let room = COMPLAINTS_KEPT - kept.len();
        kept.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }

    /// On one line and without control characters, since it comes out of a container.
    pub(crate) fn text(&self) -> String {
        let kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        String::from_utf8_lossy(&kept).trim().replace(char::is_control, " ")
    }
}

/// Writes to a process's stdin and reads its stdout, taking off the Engine API's framing as the bytes arrive.
#[derive(Debug)]
pub(crate) struct Attached<S = Upgraded> {
    connection: BufReader<S>,
    header: [u8; HEADER],
    header_read: usize,
    payload_left: usize,
    complaints: Complaints,
}

impl<S: AsyncRead> Attached<S> {
    pub(crate) fn new(connection: S) -> Self {
        let connection = BufReader::with_capacity(BUFFER, connection);
        Self { connection, header: [0; HEADER], header_read: 0, payload_left: 0, complaints: Complaints::default() }
    }

    pub(crate) fn complaints(&self) -> Complaints {
        self.complaints.clone()
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Attached<S> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let filled = out.filled().len();
        // Everything that is buffered is handed over, but the connection is not waited on with bytes in hand.
        while out.remaining() > 0 && (out.filled().len() == filled || !this.connection.buffer().is_empty()) {
            let available = ready!(Pin::new(&mut this.connection).poll_fill_buf(cx))?;
            if available.is_empty() {
                let cut_off = this.header_read > 0 || this.payload_left > 0;
                return Poll::Ready(if cut_off { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) });
            }
            let mut used = available.len();
            if this.payload_left == 0 {
                used = used.min(HEADER - this.header_read);
                this.header[this.header_read..][..used].copy_from_slice(&available[..used]);
                this.header_read = (this.header_read + used) % HEADER;
                if this.header_read == 0 {
                    let [.., a, b, c, d] = this.header;
                    this.payload_left = u32::from_be_bytes([a, b, c, d]) as usize;
                }
            } else {
                used = used.min(this.payload_left);
                if this.header[0] == STDOUT {
                    used = used.min(out.remaining());
                    out.put_slice(&available[..used]);
                } else {
                    this.complaints.add(&available[..used]);
                }
                this.payload_left -= used;
            }
            Pin::new(&mut this.connection).consume(used);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Attached<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.connection).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    fn frame(stream: u8, payload: &[u8]) -> Vec<u8> {
        [&[stream, 0, 0, 0], &(payload.len() as u32).to_be_bytes(), payload].concat()
    }

    #[tokio::test]
    async fn stdout_arrives_whole_however_it_is_split() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..200 {
            let (mut wire, mut expected) = (Vec::new(), Vec::new());
            for _ in 0..random.usize(..20) {
                let payload: Vec<u8> = (0..random.usize(..300)).map(|_| random.u8(..)).collect();
                let stream = random.u8(1..=2);
                wire.extend(frame(stream, &payload));
                expected.extend(payload.into_iter().filter(|_| stream == STDOUT));
            }
            let (mut near, far) = tokio::io::duplex(random.usize(1..400));
            tokio::spawn(async move { near.write_all(&wire).await });
            let mut read = Vec::new();
            Attached::new(far).read_to_end(&mut read).await.unwrap();
            assert_eq!(read, expected);
        }
    }

    #[tokio::test]
    async fn a_frame_that_is_cut_off_is_an_error() {
        for length in [3, 10] {
            let wire = frame(STDOUT, b"hello");
            let error = Attached::new(&wire[..length]).read_to_end(&mut Vec::new()).await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
        }
    }

    #[tokio::test]
    async fn complaints_are_bounded_and_printable() {
        let wire = [frame(2, b"bad\x1b[0m\n"), frame(2, &[b'x'; 9000])].concat();
        let mut attached = Attached::new(&wire[..]);
        attached.read_to_end(&mut Vec::new()).await.unwrap();
        let text = attached.complaints().text();
        assert!(text.starts_with("bad [0m x") && text.len() == COMPLAINTS_KEPT, "{text}");
    }
}
