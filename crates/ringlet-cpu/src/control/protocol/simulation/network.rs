//! A third driver of the [`Protocol`]: processes, kernels and a network on virtual time.
//!
//! A connection keeps its order, and nothing else does. A stopped process's kernel still answers
//! and keeps what comes. A dead one's closes its connections and refuses new ones. A cut holds
//! packets back until it heals, or until the kernels give the connection up.

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::mem::take;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringlet_work::{Rank, TICK};

use crate::control::protocol::{
    Action, GroupId, GroupState, LinkEvent, Links, Parser, Protocol, Purpose, encode,
};

/// The one group, which has every rank.
pub(super) const GROUP: GroupId = 7;
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(3);

/// What a rank's own thread waits for. It is polled after each event, and once a tick.
type Task<'a, T> = Box<dyn FnMut(&mut Protocol, &GroupState) -> Option<T> + 'a>;

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Kill(Rank),
    Stop(Rank),
    Resume(Rank),
    /// Between two hosts.
    Cut(usize, usize),
    Heal(usize, usize),
    /// Every connection that this rank has to another host, as a firewall might.
    Reset(Rank),
}

enum Packet {
    Syn,
    SynAck,
    Hello,
    Welcome,
    Frame(Vec<u8>),
    End(ErrorKind),
}

/// A connection's number, and 0 for its dialler or 1 for its acceptor.
type End = (usize, usize);

enum Event {
    Arrive(End, Packet),
    Keepalive(usize),
    Wake(Rank),
    Fault(Fault),
}

struct Connection {
    ranks: [Rank; 2],
    is_open: [bool; 2],
    is_dialling: bool,
    last_arrival: [Instant; 2],
}

pub(super) struct Process<'a, T> {
    pub(super) protocol: Protocol,
    pub(super) state: Arc<GroupState>,
    pub(super) host: usize,
    pub(super) is_alive: bool,
    /// What its task ended with, and when.
    pub(super) outcome: Option<(T, Duration)>,
    /// Whether it exits once its task has ended and its messages have left.
    pub(super) exits: bool,
    pub(super) dials: usize,
    task: Option<(Instant, Task<'a, T>)>,
    /// While it is stopped, what it has yet to read.
    unread: Option<Vec<(End, Packet)>>,
    links: BTreeMap<Rank, End>,
    unsent: BTreeMap<Rank, VecDeque<Vec<u8>>>,
    wake_at: Option<Instant>,
}

pub(super) struct Network<'a, T> {
    pub(super) rng: Rng,
    pub(super) ranks: Vec<Process<'a, T>>,
    start: Instant,
    now: Instant,
    events: BTreeMap<(Instant, u64), Event>,
    scheduled: u64,
    connections: Vec<Connection>,
    /// Since when each pair of hosts is cut.
    cuts: BTreeMap<(usize, usize), Instant>,
    held: Vec<(End, Packet)>,
}

impl<'a, T> Network<'a, T> {
    /// `hosts` has the host of each rank.
    pub(super) fn new(rng: Rng, hosts: &[usize]) -> Self {
        let (start, members) = (Instant::now(), (0..hosts.len()).collect::<Arc<[_]>>());
        let process = |(rank, &host)| {
            let address =
                |other| (other != host).then(|| SocketAddr::from(([192, 0, 2, other as u8], 1)));
            let remote = hosts.iter().copied().map(address).collect();
            let mut protocol =
                Protocol::new(Links::new(remote, SILENCE_LIMIT, start), Default::default());
            let (_, state) = protocol.open(GROUP, "0", members.clone(), rank, super::name(&[rank]));
            let (outcome, exits, dials, task, unread, links, unsent, wake_at) = Default::default();
            let is_alive = true;
            Process {
                protocol,
                state,
                host,
                is_alive,
                outcome,
                exits,
                dials,
                task,
                unread,
                links,
                unsent,
                wake_at,
            }
        };
        let ranks = hosts.iter().enumerate().map(process).collect();
        let (events, scheduled, connections, cuts, held) = Default::default();
        Self { rng, ranks, start, now: start, events, scheduled, connections, cuts, held }
    }

    pub(super) fn living(&self) -> impl Iterator<Item = (Rank, &Process<'a, T>)> {
        self.ranks.iter().enumerate().filter(|(_, process)| process.is_alive)
    }

    /// A time up to `most`, as often in its first hundredth as in its last nine tenths.
    pub(super) fn some_time(&mut self, most: Duration) -> Duration {
        most.mul_f64(0.001f64.powf(self.rng.f64()))
    }

    pub(super) fn spawn(
        &mut self,
        rank: Rank,
        at: Duration,
        task: impl FnMut(&mut Protocol, &GroupState) -> Option<T> + 'a,
    ) {
        self.ranks[rank].task = Some((self.start + at, Box::new(task)));
        self.schedule(self.start + at, Event::Wake(rank));
    }

    pub(super) fn inject(&mut self, at: Duration, fault: Fault) {
        self.schedule(self.start + at, Event::Fault(fault));
    }

    pub(super) fn run_until(&mut self, end: Duration) {
        while let Some(next) = self.events.first_entry().filter(|it| it.key().0 <= self.start + end)
        {
            self.now = next.key().0;
            match next.remove() {
                Event::Arrive(end, packet) => self.arrive(end, packet),
                Event::Keepalive(number) => {
                    if self.cut_since(number).is_some_and(|since| self.now - since >= SILENCE_LIMIT)
                    {
                        self.break_connection(number, ErrorKind::TimedOut);
                    }
                }
                Event::Wake(rank) => self.run(rank),
                Event::Fault(fault) => self.strike(fault),
            }
        }
    }

    fn schedule(&mut self, at: Instant, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    fn strike(&mut self, fault: Fault) {
        let numbers = 0..self.connections.len();
        match fault {
            Fault::Kill(rank) => {
                self.ranks[rank].is_alive = false;
                for (number, side) in numbers.flat_map(|number| [(number, 0), (number, 1)]) {
                    if self.connections[number].ranks[side] == rank {
                        self.close((number, side));
                    }
                }
            }
            Fault::Stop(rank) => _ = self.ranks[rank].unread.get_or_insert_default(),
            Fault::Resume(rank) => {
                let unread = self.ranks[rank].unread.take().unwrap_or_default();
                // It may look at its clock before its sockets.
                if self.rng.bool() {
                    self.run(rank);
                }
                unread.into_iter().for_each(|(end, packet)| self.read(end, packet));
                self.run(rank);
            }
            Fault::Cut(a, b) => {
                self.cuts.entry((a.min(b), a.max(b))).or_insert(self.now);
                numbers
                    .for_each(|it| self.schedule(self.now + SILENCE_LIMIT, Event::Keepalive(it)));
            }
            Fault::Heal(a, b) => {
                self.cuts.remove(&(a.min(b), a.max(b)));
                take(&mut self.held).into_iter().for_each(|(end, packet)| self.arrive(end, packet));
            }
            Fault::Reset(rank) => {
                for number in numbers {
                    let (a, b) = self.hosts_of(number);
                    if a != b && self.connections[number].ranks.contains(&rank) {
                        self.break_connection(number, ErrorKind::ConnectionReset);
                    }
                }
            }
        }
    }

    fn hosts_of(&self, number: usize) -> (usize, usize) {
        let [a, b] = self.connections[number].ranks.map(|rank| self.ranks[rank].host);
        (a.min(b), a.max(b))
    }

    fn cut_since(&self, number: usize) -> Option<Instant> {
        self.cuts.get(&self.hosts_of(number)).copied()
    }

    fn break_connection(&mut self, number: usize, how: ErrorKind) {
        (0..2).for_each(|side| self.read((number, side), Packet::End(how)));
    }

    fn send(&mut self, (number, side): End, packet: Packet) {
        let (a, b) = self.hosts_of(number);
        let delay = self.some_time(Duration::from_millis(if a == b { 2 } else { 20 }));
        let last = &mut self.connections[number].last_arrival[1 - side];
        *last = (self.now + delay).max(*last);
        let at = *last;
        self.schedule(at, Event::Arrive((number, 1 - side), packet));
    }

    fn close(&mut self, end @ (number, side): End) {
        if take(&mut self.connections[number].is_open[side]) {
            self.send(end, Packet::End(ErrorKind::UnexpectedEof));
        }
    }

    /// What a kernel does with a packet.
    fn arrive(&mut self, end @ (number, side): End, packet: Packet) {
        match packet {
            _ if self.cut_since(number).is_some() => self.held.push((end, packet)),
            Packet::Syn if self.ranks[self.connections[number].ranks[side]].is_alive => {
                self.connections[number].is_open[side] = true;
                self.send(end, Packet::SynAck);
            }
            Packet::Syn => self.send(end, Packet::End(ErrorKind::ConnectionRefused)),
            packet => self.read(end, packet),
        }
    }

    /// What a service thread does with it.
    fn read(&mut self, end @ (number, side): End, packet: Packet) {
        let connection = &mut self.connections[number];
        let (rank, peer) = (connection.ranks[side], connection.ranks[1 - side]);
        let (process, target) = (&mut self.ranks[rank], (peer, Purpose::Control));
        if !connection.is_open[side] {
            return;
        } else if let Some(unread) = &mut process.unread {
            return unread.push((end, packet));
        }
        let (protocol, dialled) = (&mut process.protocol, side == 0);
        protocol.links.now = self.now;
        match packet {
            Packet::Syn => unreachable!("kernels answer it"),
            Packet::SynAck => {
                protocol.handle(LinkEvent::Connected(target));
                self.send(end, Packet::Hello);
            }
            Packet::Hello | Packet::Welcome => {
                connection.is_dialling &= !dialled;
                process.links.entry(peer).or_insert(end);
                protocol.handle(LinkEvent::Established { target, dialled });
                if !dialled {
                    self.send(end, Packet::Welcome);
                }
            }
            Packet::Frame(bytes) => {
                let mut parser = Parser::default();
                parser.feed(&bytes);
                let (group, message) = parser.next().unwrap().unwrap();
                protocol.receive(peer, group, message);
            }
            Packet::End(how) => {
                if dialled && connection.is_dialling {
                    protocol.handle(LinkEvent::DialFailed(target, how.into()));
                } else if process.links.get(&peer) == Some(&end) {
                    process.links.remove(&peer);
                    protocol.handle(LinkEvent::Closed(peer, how.into()));
                }
                self.close(end);
            }
        }
        self.run(rank);
    }

    /// Lets a process do all that it can now.
    fn run(&mut self, rank: Rank) {
        let (now, process) = (self.now, &mut self.ranks[rank]);
        if !process.is_alive || process.unread.is_some() {
            return;
        }
        process.protocol.links.now = now;
        if process.protocol.links.next_timeout().is_some_and(|due| due <= now) {
            process.protocol.handle(LinkEvent::Timeout);
        }
        if let Some((_, task)) = process.task.as_mut().filter(|(begins, _)| *begins <= now)
            && let Some(outcome) = task(&mut process.protocol, &process.state)
        {
            (process.task, process.outcome) = (None, Some((outcome, now - self.start)));
        }
        take(&mut process.protocol.links.actions).into_iter().for_each(|it| self.act(rank, it));
        for (peer, frames) in take(&mut self.ranks[rank].unsent) {
            match self.ranks[rank].links.get(&peer) {
                Some(&end) => frames.into_iter().for_each(|it| self.send(end, Packet::Frame(it))),
                None => _ = self.ranks[rank].unsent.insert(peer, frames),
            }
        }

        let process = &mut self.ranks[rank];
        if process.exits && process.outcome.is_some() && process.unsent.is_empty() {
            return self.strike(Fault::Kill(rank));
        }
        let tick = process.task.as_ref().map(|_| now + TICK);
        let next = process.protocol.links.next_timeout().into_iter().chain(tick).min();
        if let Some(next) =
            next.filter(|&next| process.wake_at.is_none_or(|at| at <= now || next < at))
        {
            process.wake_at = Some(next);
            self.schedule(next, Event::Wake(rank));
        }
    }

    fn act(&mut self, rank: Rank, action: Action) {
        let process = &mut self.ranks[rank];
        match action {
            Action::Send(peer, group, message) => {
                process.unsent.entry(peer).or_default().push_back(encode(group, &message).unwrap());
            }
            Action::Discard(peer) => _ = process.unsent.remove(&peer),
            Action::Dial((peer, _)) => {
                process.dials += 1;
                let (ranks, last_arrival) = ([rank, peer], [self.now; 2]);
                let is_open = [true, false];
                self.connections.push(Connection {
                    ranks,
                    is_open,
                    is_dialling: true,
                    last_arrival,
                });
                let number = self.connections.len() - 1;
                self.send((number, 0), Packet::Syn);
            }
            Action::HangUp((peer, _)) => {
                let dial = self.connections.iter().rposition(|it| it.ranks == [rank, peer]);
                self.close((dial.unwrap(), 0));
            }
        }
    }
}
