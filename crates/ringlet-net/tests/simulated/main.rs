//! The algorithms on an in-memory network with virtual time. Everything comes from a seed.
#![allow(clippy::unwrap_used)]

mod case;
mod costs;
mod faults;
mod network;
mod trial;
mod values;
