//! When to dial a peer, and what the fate of its connections says about it.
//!
//! A link that closes proves nothing, so the node dials again. A refusal then comes from the
//! peer's own host, which has seen the process end. Silence may only be a cut in the network. A
//! peer that connects and then says nothing is stopped, and is never given up.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use ringlet_net::piece::StreamId;
use ringlet_sys::descriptors::EXHAUSTED;
use ringlet_work::TICK;
use ringlet_work::handshake::Refusal;
use serde::{Deserialize, Serialize};

use super::{Channel, GroupId, Message, Peer, version_mismatch};

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Messages between two nodes: a link.
    Control,
    Data(GroupId, Channel),
    /// One question and its answer. What becomes of it says nothing about the peer to the protocol.
    Survey,
    /// One more stream for a connection, which can do without it. It says nothing either.
    Extra(GroupId, Channel, StreamId),
}

/// The other end of a connection, and its purpose. There is one dial at a time for each.
pub(crate) type Target = (Peer, Purpose);

pub(crate) enum Action {
    /// Messages to a peer go in order, and wait for a link if there is none.
    Send(Peer, GroupId, Message),
    Dial(Target),
    /// Ends a dial, with no further event.
    HangUp(Target),
    /// Drops the messages that wait for a peer, which is lost.
    Discard(Peer),
}

pub(crate) enum LinkEvent {
    /// The host that was dialled has answered.
    Connected(Target),
    /// If the handshake failed, the error holds its [`Refusal`].
    DialFailed(Target, io::Error),
    /// Both ends of a connection have proved themselves.
    Established { target: Target, dialled: bool },
    /// The link that messages to this peer were written to has ended.
    Closed(Peer, io::Error),
    /// A message found no thread to take it.
    ThreadEnded(Peer),
    /// [`Links::next_timeout`] has come.
    Timeout,
}

/// Why a peer is taken to be gone.
#[derive(Clone, Debug)]
pub(crate) struct Loss {
    pub(crate) how: String,
    /// Whether its own host said so. A peer that is merely out of reach may live on.
    pub(crate) certain: bool,
}

struct Dial {
    /// When the peer's host was last heard from, or the first attempt was made.
    since: Instant,
    attempts: u32,
    is_under_way: bool,
    /// When to try again, or to look at the attempt under way. Absent once the host has answered.
    due: Option<Instant>,
}

const ADVICE: &str = "check the network and any firewall, or choose an interface with \
                      RINGLET_SOCKET_IFNAME and ports with RINGLET_PORT_RANGE";

pub(crate) struct Links {
    /// The time of all that happens, until the driver sets it again.
    pub(crate) now: Instant,
    /// The address of each peer on another host.
    remote: Vec<Option<SocketAddr>>,
    /// How long a host may be silent. Zero among threads, which need no connections.
    silence_limit: Duration,
    /// The peers that were ever reached, and those that have a link now.
    met: BTreeSet<Peer>,
    linked: BTreeSet<Peer>,
    dials: BTreeMap<Target, Dial>,
    losses: BTreeMap<Peer, Loss>,
    /// Where a peer was out of reach, and none has been reached since.
    silent_hosts: BTreeSet<IpAddr>,
    /// For the driver to take, and to carry out in order.
    pub(crate) actions: Vec<Action>,
}

impl Links {
    pub(crate) fn new(
        remote: Vec<Option<SocketAddr>>,
        silence_limit: Duration,
        now: Instant,
    ) -> Self {
        let (met, linked, dials, losses, silent_hosts, actions) = Default::default();
        Self { now, remote, silence_limit, met, linked, dials, losses, silent_hosts, actions }
    }

    pub(super) fn are_direct(&self) -> bool {
        self.silence_limit.is_zero()
    }

    pub(super) fn is_local(&self, peer: Peer) -> bool {
        self.remote[peer].is_none()
    }

    pub(super) fn is_on_silent_host(&self, peer: Peer) -> bool {
        self.remote[peer].is_some_and(|address| self.silent_hosts.contains(&address.ip()))
    }

    pub(crate) fn loss(&self, peer: Peer) -> Option<&Loss> {
        self.losses.get(&peer)
    }

    pub(crate) fn send(&mut self, peer: Peer, group: GroupId, message: Message) {
        if self.loss(peer).is_none() {
            self.actions.push(Action::Send(peer, group, message));
            if !self.are_direct() && !self.linked.contains(&peer) {
                self.dial((peer, Purpose::Control));
            }
        }
    }

    /// Tries until there is a connection or the peer is lost.
    pub(crate) fn dial(&mut self, target: Target) {
        self.dials.entry(target).or_insert_with(|| {
            self.actions.push(Action::Dial(target));
            Dial { since: self.now, attempts: 0, is_under_way: true, due: Some(self.now) }
        });
    }

    /// It comes closer only with an event or an action.
    pub(crate) fn next_timeout(&self) -> Option<Instant> {
        self.dials.values().filter_map(|dial| dial.due).min()
    }

    pub(super) fn handle(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Connected(target) => {
                _ = self.dials.entry(target).and_modify(|d| d.due = None)
            }
            LinkEvent::DialFailed(target, error) => self.dial_failed(target, &error),
            LinkEvent::Established { target: (peer, purpose), dialled } => {
                self.met.insert(peer);
                self.remote[peer].inspect(|address| _ = self.silent_hosts.remove(&address.ip()));
                self.linked.extend((purpose == Purpose::Control).then_some(peer));
                if dialled {
                    self.dials.remove(&(peer, purpose));
                }
            }
            // The kernel has been patient already.
            LinkEvent::Closed(peer, error) if is_silence(&error) => self.unreachable(peer, &error),
            LinkEvent::Closed(peer, _) => {
                self.linked.remove(&peer);
                self.dial((peer, Purpose::Control));
            }
            LinkEvent::ThreadEnded(peer) => self.lose(peer, "its thread has ended".into(), true),
            LinkEvent::Timeout => {
                let targets: Vec<_> = self.dials.keys().copied().collect();
                targets.into_iter().for_each(|target| self.check_dial(target));
            }
        }
    }

    /// Silence is counted in short steps, and the time by which a step is late is left out: then it
    /// was this process that was stopped.
    fn check_dial(&mut self, target: Target) {
        let Some(dial) = self.dials.get_mut(&target) else { return };
        let Some(due) = dial.due.filter(|&due| due <= self.now) else { return };
        dial.since += self.now - due;
        let left = self.silence_limit.saturating_sub(self.now - dial.since);
        dial.due = Some(self.now + left.min(self.silence_limit / 8));
        if !std::mem::replace(&mut dial.is_under_way, true) {
            self.actions.push(Action::Dial(target));
        } else if left.is_zero() {
            self.actions.push(Action::HangUp(target));
            self.dial_failed(target, &ErrorKind::TimedOut.into());
        }
    }

    fn dial_failed(&mut self, target: Target, error: &io::Error) {
        let Some(dial) = self.dials.remove(&target) else { return };
        let (peer, at) = (target.0, self.at(target.0));
        let how = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(&Refusal::Version { theirs, .. }) => {
                return self.lose(peer, version_mismatch(theirs), false);
            }
            Some(_) => format!("its process has ended, and another answers{at}"),
            // The driver has broken the group that the stream was for.
            None if error.kind() == EXHAUSTED && target.1 != Purpose::Control => return,
            None if error.kind() != ErrorKind::ConnectionRefused => {
                return self.retry(target, dial, error);
            }
            None if self.met.contains(&peer) || self.is_local(peer) => {
                format!("its process{at} has ended")
            }
            None => format!("nothing listens{at}. Its process has ended, or else {ADVICE}"),
        };
        self.lose(peer, how, true);
    }

    fn retry(&mut self, target: Target, dial: Dial, error: &io::Error) {
        // The backlog of a stopped rank on this host is full, or this process is out of
        // descriptors. Neither says that the peer is lost.
        let is_postponed = matches!(error.kind(), ErrorKind::WouldBlock | EXHAUSTED);
        let since = match dial.due {
            _ if is_postponed => self.now,
            None if !is_silence(error) => self.now,
            due => dial.since + (self.now - due.unwrap_or(self.now)),
        };
        if self.now - since >= self.silence_limit {
            return self.unreachable(target.0, error);
        }
        let attempts = dial.attempts.saturating_add(1);
        let delay = if is_postponed { TICK } else { Duration::from_millis(1 << attempts.min(8)) };
        let due = Some(self.now + delay);
        self.dials.insert(target, Dial { since, attempts, is_under_way: false, due });
    }

    fn at(&self, peer: Peer) -> String {
        self.remote[peer].map(|address| format!(" at {address}")).unwrap_or_default()
    }

    fn unreachable(&mut self, peer: Peer, error: &io::Error) {
        let how = format!("it cannot be reached{} ({error}); {ADVICE}", self.at(peer));
        self.silent_hosts.extend(self.remote[peer].map(|address| address.ip()));
        self.lose(peer, how, false);
    }

    fn lose(&mut self, peer: Peer, how: String, certain: bool) {
        self.losses.entry(peer).or_insert(Loss { how, certain });
        self.actions.push(Action::Discard(peer));
    }
}

/// Whether the kernel gave up on a host that does not answer.
fn is_silence(error: &io::Error) -> bool {
    use ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown)
}
