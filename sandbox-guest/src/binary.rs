//! The guest's executable: embedded by `build.rs`, or built elsewhere.

use std::fmt;
use std::io::Read;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use sandbox_core::util::{excerpt, sha256_hex};
use sandbox_core::{Error, Result};

const MAX_SIZE: u64 = 64 << 20;

/// What `build.rs` made for one architecture.
struct Built {
    architecture: &'static str,
    bytes: Option<&'static [u8]>,
    /// Why there is no statically linked guest.
    obstacle: Option<&'static str>,
}

static BUILT: [Built; 2] = include!(concat!(env!("OUT_DIR"), "/built.rs"));
static EMBEDDED: [OnceLock<Binary>; 2] = [const { OnceLock::new() }; 2];

fn index_of(architecture: &str) -> Option<usize> {
    let name = match architecture {
        "amd64" => "x86_64",
        "arm64" => "aarch64",
        other => other,
    };
    BUILT.iter().position(|built| built.architecture == name)
}

/// A guest's executable. Clones share it.
#[derive(Clone)]
pub struct Binary {
    bytes: Bytes,
    architecture: &'static str,
    digest: Arc<OnceLock<String>>,
}

impl Binary {
    /// The statically linked guest for `x86_64` (`amd64`) or `aarch64` (`arm64`), if one could be compiled.
    pub fn embedded(architecture: &str) -> Option<Self> {
        index_of(architecture).filter(|index| BUILT[*index].obstacle.is_none()).and_then(Self::built)
    }

    /// The guest for this machine, which may need this machine's C library.
    pub fn for_host() -> Option<Self> {
        index_of(std::env::consts::ARCH).filter(|_| cfg!(target_os = "linux")).and_then(Self::built)
    }

    fn built(index: usize) -> Option<Self> {
        let (bytes, architecture) = (Bytes::from_static(BUILT[index].bytes?), BUILT[index].architecture);
        Some(EMBEDDED[index].get_or_init(|| Self { bytes, architecture, digest: Arc::default() }).clone())
    }

    /// Reads a guest that was built elsewhere. It must be a 64-bit Linux executable for x86 or Arm.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let unreadable = |error| Error::io(format!("cannot read the guest {}", path.display()), error);
        let mut bytes = Vec::new();
        if std::fs::metadata(path).map_err(unreadable)?.is_file() {
            std::fs::File::open(path)
                .and_then(|file| file.take(MAX_SIZE).read_to_end(&mut bytes))
                .map_err(unreadable)?;
        }
        let is_elf = bytes.starts_with(b"\x7fELF\x02\x01") && (bytes.len() as u64) < MAX_SIZE;
        let architecture = match bytes.get(18..20).filter(|_| is_elf) {
            Some([0x3e, 0]) => "x86_64",
            Some([0xb7, 0]) => "aarch64",
            _ => {
                return Err(Error::invalid(format!(
                    "{} is not a Linux executable under 64 MiB for x86_64 or aarch64; build the guest with `cargo build \
                     --release -p sandbox-runner-guest --target x86_64-unknown-linux-musl`, or its aarch64 twin",
                    path.display()
                )));
            }
        };
        Ok(Self { bytes: bytes.into(), architecture, digest: Arc::default() })
    }

    /// Says why [`embedded`](Self::embedded) has nothing for this architecture, and how to mend that.
    pub fn remedy(architecture: &str) -> String {
        match index_of(architecture).map(|index| &BUILT[index]) {
            None => format!("the guest runs on x86_64 and aarch64, not on {}", excerpt(architecture)),
            Some(Built { architecture, obstacle: None, .. }) => format!("this build has a guest for {architecture}"),
            Some(Built { architecture, obstacle: Some(obstacle), .. }) => format!(
                "this build has no static guest for {architecture} ({obstacle}); \
                 run `rustup target add {architecture}-unknown-linux-musl` and build again"
            ),
        }
    }

    /// The file's content.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The 64 hexadecimal digits of its SHA-256.
    pub fn digest(&self) -> &str {
        self.digest.get_or_init(|| sha256_hex(&self.bytes))
    }

    /// `x86_64` or `aarch64`.
    pub fn architecture(&self) -> &'static str {
        self.architecture
    }
}

impl fmt::Debug for Binary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Binary").field("architecture", &self.architecture).field("size", &self.bytes.len()).finish()
    }
}
