//! The Docker backend of sandbox-runner.
