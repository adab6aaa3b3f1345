//! SQLite and Redis stores for sandbox-runner.
