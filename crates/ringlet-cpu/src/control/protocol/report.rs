//! What a rank says of itself when it is asked, and how it is asked.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use ringlet_call::{DType, OpType};
use ringlet_work::{CallSite, Rank};
use serde::{Deserialize, Serialize};

use super::{GroupId, Peer};

/// Bounds what a damaged [`PeerSet`] can ask for.
const MOST_PEERS: usize = 1 << 20;

/// What is said on a connection of a survey.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum SurveyMessage {
    /// For the receiver and for `others`, within `budget`. `offset` turns the time of the sender's
    /// host into the survey's.
    Ask {
        question: Question,
        others: PeerSet,
        budget: Duration,
        offset: i64,
    },
    /// What time is it, on the clock of the rank that began the survey?
    AskTime,
    Time(i64),
    Answers(Vec<(Peer, Answer)>),
    /// Who holds up whom in the job? In a large one, few ranks survey it and the others ask those.
    AskFindings,
    Findings(Vec<Finding>),
}

/// What a report is to have, besides what all have.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Question {
    pub(crate) stack: bool,
    /// How many of the calls that have ended.
    pub(crate) ended_calls: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Report(Box<Report>),
    /// Its host refuses the connection.
    Ended,
    /// Its host takes the connection, and it says nothing.
    Stopped,
    /// Its host says nothing.
    Silent,
    /// Whoever was to ask it could not.
    Unknown,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) groups: Vec<GroupReport>,
    pub(crate) waits: Vec<Wait>,
    /// What broke a group, unless this rank has made another since.
    pub(crate) fault: Option<String>,
    /// Whether it has made a group since one broke, as after `shrink`.
    pub(crate) has_recovered: bool,
    /// Over the last seconds, and over the last minute.
    pub(crate) loads: [Load; 2],
    pub(crate) stack: Stack,
    /// When it was made. Like all times in it, nanoseconds on the survey's clock.
    pub(crate) time: i64,
}

impl Report {
    pub(crate) fn calls(&self) -> impl Iterator<Item = (&GroupReport, &CallReport)> {
        self.groups.iter().flat_map(|group| group.calls.iter().map(move |call| (group, call)))
    }

    pub(crate) fn pending(&self) -> impl Iterator<Item = (&GroupReport, &CallReport)> {
        self.calls().filter(|(_, call)| call.ended.is_none())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct GroupReport {
    pub(crate) id: GroupId,
    pub(crate) name: String,
    /// The last collective that it entered, the last that it finished, and the kind of the first.
    pub(crate) entered: u64,
    pub(crate) finished: u64,
    pub(crate) last_op_type: OpType,
    /// Oldest first. Their `peer` is a [`Peer`].
    pub(crate) calls: Vec<CallReport>,
}

/// A wait that is going on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub(crate) group: GroupId,
    pub(crate) site: CallSite,
    /// The number of its collective, which is 0 for the group's set-up.
    pub(crate) seq: Option<u64>,
    pub(crate) members: PeerSet,
    /// Whom its transport waits for. Between hosts that may be a neighbour who waits too.
    pub(crate) awaited: PeerSet,
    pub(crate) waited: Duration,
    /// Whether the call is asynchronous, so that its caller may be doing something else.
    pub(crate) is_background: bool,
    /// Whether it is the GPU that waits, in a call that no host is known to be missing from.
    pub(crate) is_cuda: bool,
}

/// One call in a rank's record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallReport {
    /// Its number among its engine's collectives; absent for a message.
    pub seq: Option<u64>,
    /// What it does.
    pub op_type: OpType,
    /// The type of its elements.
    pub dtype: DType,
    /// Its root, or its other end.
    pub peer: Option<Rank>,
    /// The bytes that it reads and writes.
    pub sizes: (usize, usize),
    /// A message's.
    pub tag: i64,
    /// Whether it runs on a GPU.
    pub is_cuda: bool,
    /// In nanoseconds since 1970.
    pub began: i64,
    /// Likewise, once it has.
    pub ended: Option<i64>,
    /// Whether it ended in an error.
    pub has_failed: bool,
}

/// How a rank has spent some stretch of time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Load {
    pub(crate) window: Duration,
    pub(crate) in_calls: Duration,
    /// For the peers that it waited for longest.
    pub(crate) waits: Vec<(Peer, WaitSums)>,
}

/// The sum of some waits' lengths in seconds, and of their squares.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct WaitSums(pub(crate) f64, pub(crate) f64);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) enum Stack {
    #[default]
    NotAsked,
    GilHeld,
    /// Innermost first.
    Frames(Vec<Frame>),
}

/// A line of Python that is being run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Frame {
    /// As Python has it.
    pub file: String,
    /// From 1.
    pub line: u32,
    /// The name of its function.
    pub function: String,
    /// Whether it is an installed package's or Python's, and so not the user's own.
    pub is_library: bool,
}

impl fmt::Display for Frame {
    /// A file may have any name, and this goes into logs.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let folders = usize::from(self.is_library);
        let start = self.file.rmatch_indices('/').nth(folders).map_or(0, |(at, _)| at + 1);
        let (file, function) = (self.file[start..].escape_debug(), self.function.escape_debug());
        write!(f, "{file}:{} in {function}", self.line)
    }
}

/// Why some ranks do not get on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub(crate) culprits: Vec<Peer>,
    pub(crate) is_deadlock: bool,
    pub(crate) held_up: Vec<HeldUp>,
    /// The verdict in words: one line, and then its details.
    pub(crate) lines: Vec<String>,
}

/// Ranks that wait alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HeldUp {
    pub(crate) group: GroupId,
    pub(crate) seq: Option<u64>,
    pub(crate) waiters: PeerSet,
    /// The members at the end of their waits within the group, who may wait in another.
    pub(crate) at_fault: PeerSet,
}

/// Peers in order. A thousand that are neighbours take a few bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct PeerSet(Vec<Range<Peer>>);

impl PeerSet {
    pub(crate) fn iter(&self) -> impl Iterator<Item = Peer> + '_ {
        self.0.iter().flat_map(|run| run.clone().take(MOST_PEERS))
    }

    pub(crate) fn contains(&self, peer: Peer) -> bool {
        self.0.iter().any(|run| run.contains(&peer))
    }
}

impl FromIterator<Peer> for PeerSet {
    fn from_iter<I: IntoIterator<Item = Peer>>(peers: I) -> Self {
        let mut peers = Vec::from_iter(peers);
        peers.sort_unstable();
        peers.dedup();
        let runs = peers.chunk_by(|a, b| a + 1 == *b);
        Self(runs.map(|run| run[0]..run[0] + run.len()).collect())
    }
}
