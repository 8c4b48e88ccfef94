//! Who begins a survey when no call does: `ringlet status`, and the job's own look for stragglers.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringlet_sys::socket::{Address, Socket};

use super::Node;
use super::connection::write_within;
use super::survey::WITH_STACK;
use crate::control::protocol::report::Question;
use crate::control::protocol::{Peer, SAMPLE_INTERVAL};

/// How long the command may take to ask, and to read.
const CLIENT_TIME: Duration = Duration::from_secs(10);
/// In a whole trace, and of any one rank.
const TRACED_CALLS: usize = 200_000;
const FEWEST_TRACED_CALLS: usize = 32;
const LONGEST_LOOK_INTERVAL: Duration = Duration::from_secs(15);

/// The command finds it by its name, which has the job's identity and size in it.
pub(super) fn listen(node: &Node) -> io::Result<Socket> {
    let (job, random) =
        (node.directory.entries[0].token, u64::from_le_bytes(ringlet_sys::random()?));
    let size = node.directory.entries.len();
    Socket::listen(&Address::Local(format!("ringlet-status-{job}-{size}-{random:x}")))
}

/// Greets with a byte, reads one that says whether a trace is wanted, and answers in JSON.
pub(super) fn serve(node: &Node, socket: Socket) -> io::Result<()> {
    write_within(&mut &socket, b"\n", CLIENT_TIME)?;
    socket.set_read_timeout(CLIENT_TIME)?;
    let mut request = [0];
    if socket.read_blocking(&mut request)? == 0 {
        return Ok(());
    }
    let (has_calls, share) = (request == *b"t", TRACED_CALLS / node.directory.entries.len());
    let ended_calls = if has_calls { share.max(FEWEST_TRACED_CALLS) } else { 0 };
    let picture = node.survey(Question { ended_calls, ..WITH_STACK }, None, &|| Ok(()));
    let text = picture.map_err(io::Error::other)?.to_json(has_calls).to_string();
    write_within(&mut &socket, text.as_bytes(), CLIENT_TIME)
}

/// Samples this rank's time. On the first rank it also surveys the job now and then, and logs a
/// straggler that lasts, once.
pub(super) struct Sampler {
    pub(super) due: Instant,
    /// Absent where there is no looking.
    interval: Option<Duration>,
    looked_at: Instant,
    was_active: bool,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Default)]
struct Seen {
    /// The stragglers of the last look, and when each was first one.
    since: BTreeMap<Peer, Instant>,
    logged: BTreeSet<Peer>,
}

impl Sampler {
    pub(super) fn new(node: &Node, warn_after: Duration) -> Self {
        let looks = node.directory.entries.len() > 1 && warn_after != Duration::MAX;
        let interval =
            looks.then(|| (warn_after / 2).clamp(2 * SAMPLE_INTERVAL, LONGEST_LOOK_INTERVAL));
        let now = Instant::now();
        Self { due: now, interval, looked_at: now, was_active: false, seen: Arc::default() }
    }

    pub(super) fn run_if_due(&mut self, node: &Arc<Node>, now: Instant) {
        if now < self.due {
            return;
        }
        self.due = now + SAMPLE_INTERVAL;
        self.was_active |= node.with(|protocol| protocol.sample());
        if self.was_active && self.interval.is_some_and(|it| now - self.looked_at >= it) {
            (self.looked_at, self.was_active) = (now, false);
            let seen = self.seen.clone();
            if node.with(|protocol| protocol.is_first()) {
                node.on_survey_thread(move |node| look(node, &seen));
            }
        }
    }
}

/// A straggler lasts if it is one over a time that began after it was first seen to be.
fn look(node: &Node, seen: &Mutex<Seen>) {
    let Ok(picture) = node.survey(Question::default(), None, &|| Ok(())) else { return };
    let (stragglers, Seen { since, logged }) = (picture.stragglers(), &mut *seen.lock());
    since.retain(|peer, _| stragglers.iter().any(|straggler| straggler.peer == *peer));
    for straggler in &stragglers {
        let since = since.entry(straggler.peer).or_insert_with(Instant::now);
        if since.elapsed() >= straggler.window && !logged.contains(&straggler.peer) {
            log::warn!("{}. `ringlet status` shows more", picture.describe_straggler(straggler));
            // One line is enough for all the ranks of a slow host.
            logged.extend(stragglers.iter().map(|straggler| straggler.peer));
        }
    }
}
