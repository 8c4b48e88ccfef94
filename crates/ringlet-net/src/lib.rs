//! Collectives between hosts.

pub mod address;
