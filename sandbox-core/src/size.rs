//! Amounts of memory and of CPU, as people write them.

use std::{fmt, marker::PhantomData, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Error, Result, util::excerpt};

/// A number of bytes. Units are Docker's, so `2g`, `2G`, `2GB` and `2GiB` are all 2 × 1024³.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(u64);

const UNITS: [(char, u32); 4] = [('t', 40), ('g', 30), ('m', 20), ('k', 10)];

impl Size {
    /// That many bytes.
    pub const fn bytes(count: u64) -> Self {
        Self(count)
    }

    /// That many times 1024 bytes.
    pub const fn kib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 10))
    }

    /// That many times 1024² bytes.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// That many times 1024³ bytes.
    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }

    /// The number of bytes.
    pub const fn as_bytes(self) -> u64 {
        self.0
    }
}

/// `number × scale`, rounded down, for a plain decimal such as `1.5`.
fn scaled(number: &str, scale: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}");
    if digits.len() > 24 || !digits.bytes().all(|b| b.is_ascii_digit()) {
        return None;
    }
    let value = digits.parse::<u128>().ok()?.checked_mul(scale.into())? / 10u128.pow(fraction.len() as u32);
    value.try_into().ok()
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(lower.len()));
        let shift = match unit {
            "" | "b" => Some(0),
            _ => UNITS.iter().find_map(|&(letter, shift)| {
                matches!(unit.strip_prefix(letter)?, "" | "b" | "i" | "ib").then_some(shift)
            }),
        };
        shift.and_then(|shift| scaled(number.trim_end(), 1 << shift)).map(Self).ok_or_else(|| {
            Error::invalid(format!("{} is not a size: write a number and a unit, like `512m` or `2g`", excerpt(text)))
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match UNITS.iter().find(|(_, shift)| self.0 != 0 && self.0.trailing_zeros() >= *shift) {
            Some((letter, shift)) => f.pad(&format!("{}{letter}", self.0 >> shift)),
            None => f.pad(&self.0.to_string()),
        }
    }
}

/// A share of CPU time, in thousandths of a core: `0.5`, `2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cpus(u32);

impl Cpus {
    /// That many cores.
    pub const fn cores(count: u32) -> Self {
        Self(count.saturating_mul(1000))
    }

    /// That many thousandths of a core.
    pub const fn millis(count: u32) -> Self {
        Self(count)
    }

    /// The share in thousandths of a core.
    pub const fn as_millis(self) -> u32 {
        self.0
    }
}

impl FromStr for Cpus {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        scaled(text.trim(), 1000).and_then(|millis| millis.try_into().ok()).map(Self).ok_or_else(|| {
            Error::invalid(format!("{} is not a number of CPUs: write one like `2` or `0.5`", excerpt(text)))
        })
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&(f64::from(self.0) / 1000.0).to_string())
    }
}

/// Sends a number through the same parser as a string, so that `cpus = 2` and `cpus = "2"` agree.
struct NumberOrText<T>(PhantomData<T>);

impl<T: FromStr<Err = Error>> de::Visitor<'_> for NumberOrText<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number or a string")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

macro_rules! serde_as_text {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(NumberOrText(PhantomData))
            }
        }
    )*};
}

serde_as_text!(Size, Cpus);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_however_they_are_spelt() {
        for text in ["2g", "2G", "2GB", "2GiB", " 2 gi ", "2048m", "2147483648", "0.001953125t"] {
            assert_eq!(text.parse::<Size>().unwrap(), Size::gib(2), "{text}");
        }
        for text in ["", "g", ".", "-1g", "+1g", "1e3", "2x", "1.2.3m", "2gg", "99999999999t", "２g", "1,5g"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn amounts_survive_a_round_trip() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let size = Size::bytes(random.u64(..) >> random.u32(..64) << random.u32(..44));
            assert_eq!(size.to_string().parse::<Size>().unwrap(), size);
            let cpus = Cpus::millis(random.u32(..) >> random.u32(..32));
            assert_eq!(cpus.to_string().parse::<Cpus>().unwrap(), cpus);
        }
    }

    #[test]
    fn numbers_and_strings_read_alike() {
        let read: Vec<Cpus> = serde_json::from_str(r#"[2, "2", 2.0, 0.5]"#).unwrap();
        assert_eq!(read, [Cpus::cores(2), Cpus::cores(2), Cpus::cores(2), Cpus::millis(500)]);
    }
}
