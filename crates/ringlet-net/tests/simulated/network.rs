//! Any number of hosts on one thread, joined by pipes that delay, split and lose bytes.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap, VecDeque};

use fastrand::Rng;
use ringlet_call::{CollectiveArgs, Exit, Fingerprint, RankInfo, Span, SpanMut};
use ringlet_net::{Endpoint, Step, Transport};

/// How the pipes behave. Time is in ticks, and computing takes none.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    pub seed: u64,
    /// A write arrives after one tick and up to this many more. Hosts start as unevenly.
    pub jitter: u64,
    /// The bytes that a pipe holds, like a socket's buffers.
    pub capacity: usize,
    /// Whether reads and writes stop short at random.
    pub short: bool,
    pub fault: Option<Fault>,
}

impl Conditions {
    /// Every write takes one tick, so the time of a collective is its number of rounds.
    pub const IDEAL: Self =
        Self { seed: 0, jitter: 0, capacity: usize::MAX, short: false, fault: None };

    pub fn rough(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let capacity = rng.choice([5, 64, 1000, usize::MAX]).unwrap();
        Self { seed, jitter: rng.u64(0..20), capacity, short: rng.bool(), fault: None }
    }
}

/// Strikes once `host` has made `after` reads and writes that moved bytes.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub host: usize,
    pub after: usize,
    /// The other end of the link that is cut, with all that is on it. If absent, `host` dies.
    pub cut: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Finished(Fingerprint),
    /// Waiting for these hosts, for ever.
    Stuck(BTreeSet<usize>),
    Killed,
}

/// What one host did.
#[derive(Clone, Debug)]
pub struct Record {
    pub outcome: Outcome,
    pub started: u64,
    pub ended: u64,
    pub sent: usize,
    pub received: usize,
    /// Reads and writes that moved bytes.
    pub steps: usize,
    pub peers: BTreeSet<usize>,
}

#[derive(Default)]
struct Pipe {
    /// Writes with the time at which they arrive.
    writes: VecDeque<(u64, VecDeque<u8>)>,
    len: usize,
}

struct Network {
    conditions: Conditions,
    rng: Rng,
    now: u64,
    pipes: HashMap<(usize, usize), Pipe>,
    /// When to step which host.
    agenda: BinaryHeap<Reverse<(u64, usize)>>,
    records: Vec<Record>,
}

impl Network {
    fn struck(&self) -> Option<Fault> {
        self.conditions.fault.filter(|fault| self.records[fault.host].steps >= fault.after)
    }

    fn is_dead(&self, host: usize) -> bool {
        self.struck().is_some_and(|fault| fault.cut.is_none() && fault.host == host)
    }

    /// How many of `wanted` bytes `host` may move to or from `peer`.
    fn allowance(&mut self, host: usize, peer: usize, wanted: usize) -> usize {
        assert!(wanted > 0 && host != peer);
        let is_cut = self.struck().is_some_and(|fault| {
            [(host, Some(peer)), (peer, Some(host))].contains(&(fault.host, fault.cut))
        });
        match self.conditions.short {
            _ if is_cut || self.is_dead(host) => 0,
            true => self.rng.usize(1..=wanted),
            false => wanted,
        }
    }

    fn note(&mut self, host: usize, peer: usize, moved: usize) -> &mut Record {
        let record = &mut self.records[host];
        record.peers.insert(peer);
        record.steps += usize::from(moved > 0);
        if let (0, Outcome::Stuck(wanted)) = (moved, &mut record.outcome) {
            wanted.insert(peer);
        }
        record
    }
}

struct Port<'a> {
    network: &'a RefCell<Network>,
    host: usize,
}

impl Transport for Port<'_> {
    fn send(&self, peer: usize, head: &[u8], body: Span<'_>) -> usize {
        let net = &mut *self.network.borrow_mut();
        let allowed = net.allowance(self.host, peer, head.len() + body.len());
        let pipe = net.pipes.entry((self.host, peer)).or_default();
        let len = allowed.min(net.conditions.capacity - pipe.len);
        if len > 0 {
            let delayed = net.now + 1 + net.rng.u64(0..=net.conditions.jitter);
            let arrival = delayed.max(pipe.writes.back().map_or(0, |write| write.0));
            let data = head.iter().copied().chain(body.window(0, len).to_vec()).take(len);
            pipe.writes.push_back((arrival, data.collect()));
            pipe.len += len;
            net.agenda.push(Reverse((arrival, peer)));
        }
        net.note(self.host, peer, len).sent += len;
        len
    }

    fn receive(&self, peer: usize, into: SpanMut<'_>) -> usize {
        let net = &mut *self.network.borrow_mut();
        let allowed = net.allowance(self.host, peer, into.len());
        let mut len = 0;
        if let Some(pipe) = net.pipes.get_mut(&(peer, self.host)) {
            let was_full = pipe.len == net.conditions.capacity;
            if let Some((_, data)) = pipe.writes.front_mut().filter(|write| write.0 <= net.now) {
                len = allowed.min(data.len());
                into.window(0, len).write(&data.drain(..len).collect::<Vec<_>>());
                if data.is_empty() {
                    pipe.writes.pop_front();
                }
            }
            pipe.len -= len;
            if was_full && len > 0 {
                net.agenda.push(Reverse((net.now, peer)));
            }
            if pipe.len == 0 {
                net.pipes.remove(&(peer, self.host));
            }
        }
        net.note(self.host, peer, len).received += len;
        len
    }
}

/// Runs a collective on each host, until nothing more can happen.
pub fn run(
    hosts: &[Endpoint],
    exchanges: &[CollectiveArgs<'_>],
    conditions: Conditions,
) -> Vec<Record> {
    let mut rng = Rng::with_seed(conditions.seed);
    let records: Vec<_> = std::iter::repeat_with(|| Record {
        outcome: Outcome::Stuck(BTreeSet::new()),
        started: rng.u64(0..=5 * conditions.jitter),
        ended: 0,
        sent: 0,
        received: 0,
        steps: 0,
        peers: BTreeSet::new(),
    })
    .take(hosts.len())
    .collect();
    let agenda = records.iter().zip(0..).map(|(r, host)| Reverse((r.started, host))).collect();
    let pipes = HashMap::new();
    let network = RefCell::new(Network { conditions, rng, now: 0, pipes, agenda, records });
    let ports: Vec<_> = (0..hosts.len()).map(|host| Port { network: &network, host }).collect();
    let rank_info = |rank| RankInfo { rank, size: hosts.len() };
    let mut tasks: Vec<_> =
        (0..hosts.len()).map(|h| hosts[h].start(&ports[h], rank_info(h), &exchanges[h])).collect();

    while let Some(host) = next_turn(&network) {
        let step = tasks[host].step();
        let net = &mut *network.borrow_mut();
        net.records[host].ended = net.now;
        match step {
            Step::Done(outcome) => {
                net.records[host].outcome = Outcome::Finished(match outcome {
                    Ok(()) => Fingerprint { balance: 0, ..exchanges[host].fingerprint },
                    Err(Exit::Mismatch(merged)) => merged,
                    Err(Exit::Failed(error)) => panic!("{error}"),
                });
            }
            _ if net.is_dead(host) => net.records[host].outcome = Outcome::Killed,
            Step::Again => net.agenda.push(Reverse((net.now, host))),
            Step::Stuck => {}
        }
    }
    network.borrow().records.clone()
}

/// Moves the clock on to the next host that is under way and may have something to do.
fn next_turn(network: &RefCell<Network>) -> Option<usize> {
    let net = &mut *network.borrow_mut();
    loop {
        let turn @ Reverse((time, host)) = net.agenda.pop()?;
        let record = &mut net.records[host];
        if let Outcome::Stuck(wanted) = &mut record.outcome
            && time >= record.started
            && net.agenda.peek() != Some(&turn)
        {
            wanted.clear();
            net.now = time;
            return Some(host);
        }
    }
}
