//! What the benchmarks share: interleaved timing, and the baselines that this library is held against.

pub mod baseline;
pub mod measure;

/// Any failure ends a benchmark.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
