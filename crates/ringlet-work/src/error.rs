//! Errors as data. They travel between ranks, so that every survivor reports the first cause.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{NamedRanks, Rank};

/// The result of anything that an engine does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Ranks in it are global ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs, reason = "the messages show what the fields are")]
pub enum Error {
    /// An argument has a bad value. Nothing was sent.
    #[error("{0}")]
    Value(String),

    /// An argument has a bad type. Nothing was sent.
    #[error("{0}")]
    Type(String),

    /// The ranks did not make the same call.
    #[error(
        "{site}: the ranks disagree{}\nCheck that every rank makes the same calls in the same \
         order, with the same sizes, types, op and root.",
        Lines(calls)
    )]
    Mismatch { site: Box<CallSite>, ranks: NamedRanks, calls: Vec<String> },

    /// A rank that the call needs is gone.
    #[error(
        "{site} lost {ranks}: {how}\nLook in its log for the cause, then restart the job or go on \
         without it through ringlet.shrink()."
    )]
    PeerLost { site: Box<CallSite>, ranks: NamedRanks, how: String },

    /// A rank that the call needs did not come in time.
    #[error(
        "{site}: Timed out waiting {}ms for {ranks}{}\nCheck that every rank makes the same calls in \
         the same order, or raise `timeout=`.",
        waited.as_millis(), Lines(doing)
    )]
    PeerTimeout { site: Box<CallSite>, ranks: NamedRanks, waited: Duration, doing: Vec<String> },

    /// A rank gave the group up.
    #[error("group {group:?} was aborted by {rank}: {why}. Make a new group to go on.")]
    Aborted { group: String, rank: NamedRanks, why: String },

    /// This rank's own caller asked for the wait to end, as Ctrl-C does.
    #[error("the wait was interrupted")]
    Interrupted,

    /// The system, a library or a peer did something that the engine cannot go on from.
    #[error("{0}")]
    System(String),

    /// A [`Self::System`] on one rank, as all members of its group report it.
    #[error("group {group:?} failed on {rank}: {cause}")]
    Failed { group: String, rank: NamedRanks, cause: String },
}

impl Error {
    /// The ranks at fault.
    pub fn ranks(&self) -> &[Rank] {
        match self {
            Self::Mismatch { ranks, .. }
            | Self::PeerLost { ranks, .. }
            | Self::PeerTimeout { ranks, .. } => ranks,
            Self::Aborted { rank, .. } | Self::Failed { rank, .. } => rank,
            Self::Value(_) | Self::Type(_) | Self::Interrupted | Self::System(_) => &[],
        }
    }

    /// This error as other ranks are to hear of it: a local failure says where it happened.
    #[must_use]
    pub fn on_rank(self, group: &str, rank: NamedRanks) -> Self {
        let Self::System(cause) = self else { return self };
        Self::Failed { group: group.into(), rank, cause }
    }

    /// What a caught panic becomes.
    pub fn bug() -> Self {
        Self::System("ringlet met a bug of its own; please report it with the lines above".into())
    }

    /// A system call failed while the engine tried to do `what`.
    pub fn system(what: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self::System(format!("could not {what}: {cause}"))
    }
}

/// The call in which something happened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallSite {
    /// The group's name.
    pub group: String,
    /// What was called, such as `all_reduce`.
    pub call: String,
    /// Its number among the group's collectives, from 1.
    pub seq: Option<u64>,
}

impl fmt::Display for CallSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "group {:?}: {}", self.group, self.call)?;
        self.seq.map_or(Ok(()), |seq| write!(f, " #{seq}"))
    }
}

/// An indented list, cut short where a large job would flood the log.
struct Lines<'a>(&'a [String]);

impl fmt::Display for Lines<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST: usize = 32;
        for line in self.0.iter().take(MOST) {
            write!(f, "\n  {line}")?;
        }
        match self.0.len().saturating_sub(MOST) {
            0 => Ok(()),
            more => write!(f, "\n  and {more} more"),
        }
    }
}
