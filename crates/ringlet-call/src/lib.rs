//! A collective or a message, described once, as a value that every engine runs.
//!
//! A front end wraps the user's arrays as [`Buffer`]s and fills in a [`Request`]. Checking it
//! gives a [`Call`]. Engines see a call's memory as [`Span`]s, runs of bytes in index order
//! whatever the strides, and compare calls between ranks by their [`Stamp`].

mod buffer;
mod call;
mod exchange;
mod fold;
mod joined;
mod kind;
mod layout;
mod mismatch;
mod overlap;
mod request;
mod side;
mod signature;
mod span;
mod stream;

pub use buffer::{Buffer, Device, Geometry, Lazy, Owner};
pub use call::{Call, Factor, Spans};
pub use exchange::{Exchange, Transport};
pub use fold::{Fold, Terms};
pub use joined::Joined;
pub use kind::Kind;
pub use layout::Strides;
pub use mismatch::{Testimony, explain_mismatch};
pub use request::{Form, Operand, Request, Seat};
pub use ringlet_kernels::{Cache, DType, Op, Reducer};
pub use signature::{Signature, Stamp, fingerprint_of};
pub use span::Span;
