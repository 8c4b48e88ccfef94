//! A collective or a message, described once, as a value that every engine runs.
//!
//! A front end wraps the user's arrays as [`Buffer`]s and fills in a [`CallArgs`]. Checking it
//! gives a [`Call`]. Engines see a call's memory as [`Span`]s, runs of bytes in index order
//! whatever the strides, and compare calls between ranks by their [`Fingerprint`].

mod args;
mod buffer;
mod call;
mod coalesce;
mod collective;
mod concat;
mod fold;
mod layout;
mod metadata;
mod mismatch;
mod op_type;
mod overlap;
mod side;
mod signature;
mod span;
mod stream;

pub use args::{CallArgs, OpSpec, Operand, RankInfo};
pub use buffer::{Buffer, Device, Geometry, Lazy, Owner};
pub use call::{Call, Factor, Overlap, Spans};
pub use coalesce::{coalesce, coalesced_metadata};
pub use collective::{CollectiveArgs, Collectives};
pub use concat::Concat;
pub use fold::{Fold, Terms};
pub use layout::Strides;
pub use metadata::CallMetadata;
pub use mismatch::{MismatchReport, explain_mismatch};
pub use op_type::OpType;
pub use ringlet_kernels::{Cache, DType, ReduceOp, Reducer};
pub use signature::{Fingerprint, Signature, stable_hash};
pub use span::Span;
