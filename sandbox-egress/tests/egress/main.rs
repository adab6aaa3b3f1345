//! The address rules as pure functions, and the proxy against listeners of the tests' own.
//!
//! Every proxy here has an injected resolver and dialler: no query is sent, and no address in these files is dialled.

mod addresses;
mod fixture;
mod parser;
mod policy;
mod traffic;
