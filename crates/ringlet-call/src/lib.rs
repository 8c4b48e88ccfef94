//! A collective or a message, described once, as a value that every engine runs.
//!
//! A front end wraps the user's arrays as [`Buffer`]s and fills in a [`CallArgs`]. Checking it
//! gives a [`Call`]. The CPU engine sees its memory as [`Span`]s and a GPU's engine as
//! [`Location`]s. Both compare calls between ranks by their [`Fingerprint`].

mod allocated;
mod args;
mod buffer;
mod call;
mod coalesce;
mod collective;
mod fold;
mod host_copy;
mod layout;
mod location;
mod metadata;
mod mismatch;
mod op_type;
mod overlap;
mod pack;
mod side;
mod signature;
mod span;

pub use args::{CallArgs, OpSpec, Operand, RankInfo};
pub use buffer::{Buffer, Device, Geometry, Lazy, Owner};
pub use call::{Call, Factor, Overlap};
pub use coalesce::{coalesce, coalesced_metadata};
pub use collective::{CollectiveArgs, Collectives, Exit};
pub use fold::{Fold, Terms};
pub use host_copy::HostPlaces;
pub use layout::Strides;
pub use location::Location;
pub use metadata::CallMetadata;
pub use mismatch::{MismatchReport, explain_mismatch, message_mismatch};
pub use op_type::OpType;
pub use pack::Direction;
pub use ringlet_kernels::{Cache, DType, ReduceOp, Reducer};
pub use signature::{Fingerprint, Place, Signature, stable_hash};
pub use span::{Concat, Span, SpanMut, Spans, total_len};

#[cfg(doctest)]
#[doc = include_str!("../tests/misuse.md")]
struct Misuse;
