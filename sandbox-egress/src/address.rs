//! The address rules, as pure functions.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Why a destination may not be dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    /// A private or loopback address, for which there was no opt-in.
    Private(IpAddr),
    /// A link-local, metadata, multicast or unspecified address. No setting allows these.
    Forbidden(IpAddr),
    /// The name of a cloud's metadata service. No setting allows these.
    MetadataName,
}

impl fmt::Display for Blocked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Private(ip) => write!(f, "{ip} is a private or loopback address, which needs an opt-in"),
            Self::Forbidden(ip) => {
                write!(f, "{ip} is a link-local, metadata or reserved address, which is never allowed")
            }
            Self::MetadataName => f.write_str("the name belongs to a cloud metadata service, which is never allowed"),
        }
    }
}

impl std::error::Error for Blocked {}

/// Ordered by strictness, so that an address with two readings gets the stricter one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Public,
    Private,
    Forbidden,
}

/// The first range that contains an address decides.
const V4_RANGES: &[([u8; 4], u32, Class)] = &[
    // Most systems read 0.0.0.0 as the local machine.
    ([0, 0, 0, 0], 8, Class::Forbidden),
    ([169, 254, 0, 0], 16, Class::Forbidden),
    // The metadata services of Alibaba Cloud, Azure and Oracle Cloud that lie outside the link-local range.
    ([100, 100, 100, 200], 32, Class::Forbidden),
    ([168, 63, 129, 16], 32, Class::Forbidden),
    ([192, 0, 0, 192], 32, Class::Forbidden),
    // Multicast, reserved and broadcast.
    ([224, 0, 0, 0], 3, Class::Forbidden),
    ([10, 0, 0, 0], 8, Class::Private),
    ([100, 64, 0, 0], 10, Class::Private),
    ([127, 0, 0, 0], 8, Class::Private),
    ([172, 16, 0, 0], 12, Class::Private),
    ([192, 0, 0, 0], 24, Class::Private),
    ([192, 168, 0, 0], 16, Class::Private),
    // Documentation and benchmarking ranges are not routed, so whatever answers there is local.
    ([192, 0, 2, 0], 24, Class::Private),
    ([198, 18, 0, 0], 15, Class::Private),
    ([198, 51, 100, 0], 24, Class::Private),
    ([203, 0, 113, 0], 24, Class::Private),
];

const METADATA_NAMES: &[&str] =
    &["metadata.google.internal", "metadata.goog", "metadata.tencentyun.com", "instance-data.ec2.internal"];

fn classify_v4(ip: Ipv4Addr) -> Class {
    let contains = |base: [u8; 4], bits: u32| (ip.to_bits() ^ u32::from_be_bytes(base)) >> (32 - bits) == 0;
    V4_RANGES.iter().find(|(base, bits, _)| contains(*base, *bits)).map_or(Class::Public, |range| range.2)
}

fn classify_v6(ip: Ipv6Addr) -> Class {
    let inner = |high: u16, low: u16| classify_v4(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)));
    match ip.segments() {
        [0, 0, 0, 0, 0, 0, 0, 1] => Class::Private,
        // These forms carry an IPv4 address that the kernel or a gateway delivers to: mapped, NAT64 and 6to4.
        [0, 0, 0, 0, 0, 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            inner(high, low)
        }
        // So do these, which are never public: compatible (and unspecified), translated, local NAT64 and Teredo.
        [0, 0, 0, 0, 0 | 0xffff, 0, high, low] | [0x64, 0xff9b, 1, _, _, _, high, low] => {
            inner(high, low).max(Class::Private)
        }
        [0x2001, 0, .., high, low] => inner(!high, !low).max(Class::Private),
        // Link-local and multicast, then the metadata services of AWS, Google Cloud and Oracle Cloud.
        [0xfe80..=0xfebf | 0xff00..=0xffff, ..] => Class::Forbidden,
        [0xfd00, 0xec2, ..] | [0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254] | [0xfd00..=0xfdff, .., 0xa9fe, 0xa9fe] => {
            Class::Forbidden
        }
        [0x2001, 0xdb8, ..] => Class::Private,
        [0x2000..=0x3ffe, ..] => Class::Public,
        _ => Class::Private,
    }
}

/// Checks an address that is about to be dialled. `allow_private` admits private and loopback addresses.
///
/// ```
/// use sandbox_egress::check_address;
///
/// let loopback = "127.0.0.1".parse().unwrap();
/// assert!(check_address(loopback, false).is_err());
/// assert!(check_address(loopback, true).is_ok());
/// ```
pub fn check_address(ip: IpAddr, allow_private: bool) -> Result<(), Blocked> {
    let class = match ip {
        IpAddr::V4(ip) => classify_v4(ip),
        IpAddr::V6(ip) => classify_v6(ip),
    };
    match class {
        Class::Forbidden => Err(Blocked::Forbidden(ip)),
        Class::Private if !allow_private => Err(Blocked::Private(ip)),
        Class::Private | Class::Public => Ok(()),
    }
}

/// Checks what can be known of a URL's host without a lookup: an address in any spelling, or a metadata name.
///
/// A name that passes must still be resolved with [`resolve_checked`](crate::resolve_checked).
pub fn check_host(host: &str, allow_private: bool) -> Result<(), Blocked> {
    if let Some(ip) = literal(host) {
        return check_address(ip, allow_private);
    }
    let name = host.trim_end_matches('.');
    if METADATA_NAMES.iter().any(|known| known.eq_ignore_ascii_case(name)) {
        return Err(Blocked::MetadataName);
    }
    Ok(())
}

/// The address that `host` spells, if it spells one.
pub(crate) fn literal(host: &str) -> Option<IpAddr> {
    let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    bare.parse().ok().or_else(|| legacy_v4(bare.trim_end_matches('.')).map(IpAddr::V4))
}

/// Reads the spellings that `getaddrinfo` accepts and Rust does not, such as `0x7f.1` and `2130706433`.
fn legacy_v4(text: &str) -> Option<Ipv4Addr> {
    let number = |part: &str| match part.as_bytes() {
        [b'0', b'x' | b'X', ..] => u32::from_str_radix(&part[2..], 16).ok(),
        [b'0', ..] => u32::from_str_radix(part, 8).ok(),
        [b'1'..=b'9', ..] => part.parse().ok(),
        _ => None,
    };
    let parts = text.split('.').map(number).collect::<Option<Vec<u32>>>()?;
    let (&last, leading) = parts.split_last()?;
    if leading.len() > 3 || leading.iter().any(|&part| part > 255) || last > u32::MAX >> (8 * leading.len()) {
        return None;
    }
    Some(Ipv4Addr::from_bits(leading.iter().zip([24, 16, 8]).fold(last, |bits, (part, shift)| bits | part << shift)))
}
