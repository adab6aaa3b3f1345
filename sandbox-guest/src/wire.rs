//! The wire format between a guest and its clients. Both sides compile this file, so it uses only `std`.
//!
//! A frame is a nine-byte header (body length, channel, kind; little-endian) and a body. Each request opens a channel
//! of its own. The client numbers its channels with odd numbers and the guest with even ones; channel 0 is the
//! stream's. [`Message::Hello`] and the first two fields of [`Message::Welcome`] never change, so that any two
//! versions can at least tell each other apart.

/// Changes whenever an old peer would misread a new one.
pub const VERSION: u32 = 1;
/// Opens the handshake in both directions.
pub const MAGIC: u32 = u32::from_le_bytes(*b"SBXG");
/// The length of a frame's header.
pub const HEADER: usize = 9;
/// The most payload that a sender puts in one [`Message::Data`].
pub const CHUNK: usize = 128 << 10;
/// The longest body of any frame but [`Message::Spawn`].
pub const MAX_BODY: usize = 512 << 10;
/// The longest body of a [`Message::Spawn`], which holds a whole script.
pub const MAX_SPAWN: usize = 32 << 20;
/// How many bytes either side may send on a new channel before it needs a [`Message::Credit`].
pub const WINDOW: usize = 256 << 10;
/// How far the output that a command leaves in each of its pipes may exceed its credit, so that a reader who has
/// stalled cannot hold up the report of its end.
pub const OVERDRAFT: usize = 4 << 20;

/// Why bytes are not a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

/// A value with an encoding.
pub trait Field<'a>: Sized {
    /// Appends the encoding.
    fn put(&self, out: &mut Vec<u8>);
    /// Reads a value from the front of `input`.
    fn take(input: &mut &'a [u8]) -> Result<Self, Malformed>;
}

const SHORT: Malformed = Malformed("a frame ends in the middle of a field");

macro_rules! integers {
    ($($type:ty)*) => {$(
        impl Field<'_> for $type {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_le_bytes());
            }
            fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
                let (bytes, rest) = input.split_first_chunk().ok_or(SHORT)?;
                *input = rest;
                Ok(Self::from_le_bytes(*bytes))
            }
        }
    )*};
}
integers!(u8 u16 u32 u64 i32 i64);

impl Field<'_> for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        match u8::take(input)? {
            value @ (0 | 1) => Ok(value == 1),
            _ => Err(Malformed("a flag is neither 0 nor 1")),
        }
    }
}

impl<'a> Field<'a> for &'a [u8] {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        out.extend_from_slice(self);
    }
    fn take(input: &mut &'a [u8]) -> Result<Self, Malformed> {
        let length = u32::take(input)? as usize;
        let (bytes, rest) = input.split_at_checked(length).ok_or(SHORT)?;
        *input = rest;
        Ok(bytes)
    }
}

impl<'a, T: Field<'a>> Field<'a> for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        if let Some(value) = self {
            value.put(out);
        }
    }
    fn take(input: &mut &'a [u8]) -> Result<Self, Malformed> {
        bool::take(input)?.then(|| T::take(input)).transpose()
    }
}

impl<'a> Field<'a> for Vec<&'a [u8]> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        self.iter().for_each(|item| item.put(out));
    }
    fn take(input: &mut &'a [u8]) -> Result<Self, Malformed> {
        // Nothing is reserved on the strength of the count, which may be a lie.
        (0..u32::take(input)?).map(|_| Field::take(input)).collect()
    }
}

macro_rules! record {
    ($(#[$doc:meta])* $name:ident $(<$life:lifetime>)? { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct $name $(<$life>)? { $($(#[$field_doc])* pub $field: $type,)* }

        impl<'a> Field<'a> for $name $(<$life>)? {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }
            fn take(input: &mut &'a [u8]) -> Result<Self, Malformed> {
                Ok(Self { $($field: Field::take(input)?,)* })
            }
        }
    };
}

macro_rules! choice {
    ($(#[$doc:meta])* $name:ident $(<$life:lifetime>)? {
        $($(#[$variant_doc:meta])* $tag:literal => $variant:ident $({ $($field:ident: $type:ty),* $(,)? })?,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "each variant describes its fields")]
        pub enum $name $(<$life>)? { $($(#[$variant_doc])* $variant $({ $($field: $type),* })?,)* }

        impl<'a> Field<'a> for $name $(<$life>)? {
            fn put(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant $({ $($field),* })? => {
                        out.push($tag);
                        $($($field.put(out);)*)?
                    })*
                }
            }
            fn take(input: &mut &'a [u8]) -> Result<Self, Malformed> {
                match u8::take(input)? {
                    $($tag => Ok(Self::$variant $({ $($field: Field::take(input)?),* })?),)*
                    _ => Err(Malformed(concat!("unknown kind of ", stringify!($name)))),
                }
            }
        }
    };
}

record! {
    /// What a guest knows of itself.
    About<'a> {
        /// The commands' user.
        uid: u32,
        /// The commands' group.
        gid: u32,
        /// The shell that runs scripts.
        shell: Option<&'a [u8]>,
        /// Whether the cgroup's count of out-of-memory kills can be read.
        oom_counter: bool,
        /// What the self-test found not to hold.
        failed_checks: Vec<&'a [u8]>,
        /// The last [`Message::Policy`] that any client sent.
        policy: Option<&'a [u8]>,
    }
}

record! {
    /// The size of a terminal.
    Winsize {
        /// Its height.
        rows: u16,
        /// Its width.
        columns: u16,
    }
}

record! {
    /// A command to start.
    Spawn<'a> {
        /// The program and its arguments, unless there is a script.
        argv: Vec<&'a [u8]>,
        /// Text for the shell.
        script: Option<&'a [u8]>,
        /// `NAME=value` entries laid over the guest's own environment.
        env: Vec<&'a [u8]>,
        /// The working directory.
        directory: &'a [u8],
        /// Whether input follows; if not, standard input is `/dev/null`.
        stdin: bool,
        /// A terminal in place of all three pipes.
        terminal: Option<Winsize>,
    }
}

record! {
    /// How a command ended.
    Exit {
        /// The status as `wait` gives it.
        status: i32,
        /// User and system time of the processes that were reaped.
        cpu_micros: u64,
        /// The largest resident set among them, in bytes.
        peak_memory: u64,
        /// The rise of the sandbox's count of out-of-memory kills.
        oom_kills: Option<u64>,
    }
}

record! {
    /// A file's metadata.
    Stat<'a> {
        /// Its name in a listing, else empty.
        name: &'a [u8],
        /// Type and permissions, as in `st_mode`.
        mode: u32,
        /// Its length.
        size: u64,
        /// Seconds since 1970 of the last change.
        modified: i64,
        /// Nanoseconds within that second.
        modified_nanos: u32,
    }
}

choice! {
    /// An operation on `path` in [`Message::File`].
    FileOp<'a> {
        /// Sends a regular file as data.
        1 => Read,
        /// Replaces a file by the data that follows, once `Eof` has arrived.
        2 => Write,
        /// Sends one [`Stat`] as data.
        3 => Stat,
        /// Sends a [`Stat`] for each entry.
        4 => List,
        /// Makes a folder and its parents.
        5 => MakeDir,
        /// Removes a file, a link, or a folder with all that it holds.
        6 => Remove,
        /// Moves it.
        7 => Rename { to: &'a [u8] },
        /// Sends a folder's contents as a tar archive.
        8 => Pack,
        /// Extracts the tar archive that follows into a folder.
        9 => Unpack,
        /// Checks that a folder can be read and entered, and written to if `write`.
        10 => Access { write: bool },
    }
}

choice! {
    /// The step at which a request failed.
    Step {
        /// Getting a process, a pipe or a terminal.
        1 => Resources,
        /// Entering the working directory.
        2 => Directory,
        /// Executing the program.
        3 => Program,
        /// Finding a shell.
        4 => Shell,
        /// A file operation.
        5 => File,
        /// Reading or writing what is not a regular file.
        6 => NotRegular,
        /// Parsing an archive.
        7 => Archive,
        /// A socket operation.
        8 => Socket,
        /// The process that did the work was killed, so the outcome is unknown.
        9 => Interrupted,
    }
}

choice! {
    /// A frame's kind and body.
    Message<'a> {
        /// The client's first frame.
        1 => Hello { magic: u32, version: u32 },
        /// The guest's answer. If the versions match, `about` holds an [`About`].
        2 => Welcome { magic: u32, version: u32, about: &'a [u8] },
        /// The guest's last frame on a stream whose client broke the protocol.
        3 => Refused { reason: &'a [u8] },
        /// Counts as activity, and is answered by `Done` on the same channel.
        4 => Ping,
        /// Ends the guest, and with it the sandbox.
        5 => Shutdown,
        /// An allow-list, which the guest keeps without reading it and passes to its other clients: `Done`.
        6 => Policy { text: &'a [u8] },

        /// Starts a command: `Started`, data, then `Exited`.
        16 => Spawn { command: Spawn<'a> },
        /// Works on a file: data in either direction, then `Done`.
        17 => File { path: &'a [u8], op: FileOp<'a> },
        /// Connects to a loopback port inside: `Started`, then data both ways.
        18 => Connect { port: u16 },
        /// Offers to serve the proxy's connections: `Listening`.
        19 => Listen,
        /// Ends the tree of the command on channel `target`, or every process: `Stopped` once they are gone.
        20 => Stop { target: Option<u32>, grace_millis: u32 },
        /// From the guest: a connection to the proxy's port.
        21 => Accepted,

        /// Payload. Only a command's output sets `stderr`.
        32 => Data { stderr: bool, bytes: &'a [u8] },
        /// The sender has no more payload.
        33 => Eof,
        /// The receiver may send this much more.
        34 => Credit { bytes: u32 },
        /// The sender has abandoned the channel. A command on it is stopped.
        35 => Close,
        /// Signals a command's process group.
        36 => Signal { number: u8 },
        /// Resizes a command's terminal.
        37 => Resize { size: Winsize },
        /// The command no longer reads its input.
        38 => InputClosed,

        /// The program was executed, or the connection made.
        48 => Started,
        /// A command's last frame.
        49 => Exited { exit: Exit },
        /// A request's last frame.
        50 => Done,
        /// A failed request's last frame. `errno` is Linux's, or 0; `detail` is a path or a reason.
        51 => Failed { step: Step, errno: i32, detail: &'a [u8] },
        /// The proxy's port.
        52 => Listening { port: u16 },
        /// Whether there was anything to stop.
        53 => Stopped { was_running: bool },
    }
}

const SPAWN: u8 = 16;
/// The kind of a [`Message::Data`].
pub const DATA: u8 = 32;
/// The length of a [`Message::Data`] frame up to its payload.
pub const DATA_HEADER: usize = HEADER + 5;

impl Message<'_> {
    /// Appends a whole frame.
    pub fn encode(&self, channel: u32, out: &mut Vec<u8>) {
        let start = out.len();
        0u32.put(out);
        channel.put(out);
        self.put(out);
        let body = (out.len() - start - HEADER) as u32;
        out[start..start + 4].copy_from_slice(&body.to_le_bytes());
    }
}

/// What precedes `length` bytes of payload, for senders that do not copy it.
pub fn data_header(channel: u32, stderr: bool, length: usize) -> [u8; DATA_HEADER] {
    let mut header = [0; DATA_HEADER];
    header[..4].copy_from_slice(&((length + DATA_HEADER - HEADER) as u32).to_le_bytes());
    header[4..8].copy_from_slice(&channel.to_le_bytes());
    header[8..10].copy_from_slice(&[DATA, u8::from(stderr)]);
    header[10..].copy_from_slice(&(length as u32).to_le_bytes());
    header
}

/// The length of the frame that `input` begins with, once its header is there. A `Spawn` may be `spawn_limit` long.
pub fn frame_length(mut input: &[u8], spawn_limit: usize) -> Result<Option<usize>, Malformed> {
    let Some(&kind) = input.get(HEADER - 1) else { return Ok(None) };
    let body = u32::take(&mut input)? as usize;
    if body > if kind == SPAWN { spawn_limit } else { MAX_BODY } {
        return Err(Malformed("a frame is longer than the limit"));
    }
    Ok(Some(HEADER + body))
}

/// Parses a frame of the length that [`frame_length`] gave into its channel and message.
pub fn decode(frame: &[u8]) -> Result<(u32, Message<'_>), Malformed> {
    let mut input = frame.get(4..).ok_or(SHORT)?;
    let decoded = (u32::take(&mut input)?, Message::take(&mut input)?);
    if input.is_empty() { Ok(decoded) } else { Err(Malformed("a frame has bytes after its last field")) }
}
