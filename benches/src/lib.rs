//! Benchmarks and load tests of sandbox-runner.
