//! The handles, backend traits, catalogue and agent tools of sandbox-runner.
