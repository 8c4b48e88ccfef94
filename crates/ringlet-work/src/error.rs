//! Errors as data. They travel between ranks, so that every survivor reports the first cause.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Rank;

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
    Mismatch { site: Box<CallSite>, ranks: Vec<Rank>, calls: Vec<String> },

    /// A rank that the call needs is gone.
    #[error(
        "{site} lost {}: {how}\nLook in its log for the cause, then restart the job or go on \
         without it through ringlet.shrink().",
        RankList(ranks)
    )]
    PeerLost { site: Box<CallSite>, ranks: Vec<Rank>, how: String },

    /// A rank that the call needs did not come in time.
    #[error(
        "{site}: Timed out waiting {}ms for {}{}\nCheck that every rank makes the same calls in \
         the same order, or raise `timeout=`.",
        waited.as_millis(), RankList(ranks), Lines(doing)
    )]
    PeerTimeout { site: Box<CallSite>, ranks: Vec<Rank>, waited: Duration, doing: Vec<String> },

    /// A rank gave the group up.
    #[error("group {group:?} was aborted by rank {rank}: {why}. Make a new group to go on.")]
    Aborted { group: String, rank: Rank, why: String },

    /// This rank's own caller asked for the wait to end, as Ctrl-C does.
    #[error("the wait was interrupted")]
    Interrupted,

    /// The system, a library or a peer did something that the engine cannot go on from.
    #[error("{0}")]
    System(String),
}

impl Error {
    /// The ranks at fault.
    pub fn ranks(&self) -> &[Rank] {
        match self {
            Self::Mismatch { ranks, .. }
            | Self::PeerLost { ranks, .. }
            | Self::PeerTimeout { ranks, .. } => ranks,
            Self::Aborted { rank, .. } => std::slice::from_ref(rank),
            Self::Value(_) | Self::Type(_) | Self::Interrupted | Self::System(_) => &[],
        }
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

/// Prints ranks as `rank 3` or `ranks 0, 1, 4-9`.
pub struct RankList<'a>(pub &'a [Rank]);

impl fmt::Display for RankList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("no rank");
        }
        let runs = self.0.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
            [first, _, .., last] => format!("{first}-{last}"),
            _ => run.iter().map(Rank::to_string).collect::<Vec<_>>().join(", "),
        });
        let noun = if self.0.len() == 1 { "rank" } else { "ranks" };
        write!(f, "{noun} {}", runs.collect::<Vec<_>>().join(", "))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rank_lists_fold_runs() {
        assert_eq!(RankList(&[3]).to_string(), "rank 3");
        assert_eq!(RankList(&[0, 1, 4, 5, 6, 9]).to_string(), "ranks 0, 1, 4-6, 9");
    }
}
