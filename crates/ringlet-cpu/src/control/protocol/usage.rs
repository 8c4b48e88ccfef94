//! What this rank waits for now, and how it has spent the last minute.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use ringlet_work::{Calibration, CallSite, NamedRanks, Rank};

use super::report::{Load, Report, Wait, WaitSums};
use super::{GroupId, Peer, Protocol};

/// How often a driver calls [`Protocol::sample`].
pub(crate) const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const WINDOWS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];
/// A wait for more peers than this says nothing of any.
const MOST_AWAITED: usize = 256;
const REPORTED_PEERS: usize = 8;

/// A wait that has gone on for long enough to be of interest to others.
#[derive(Clone)]
pub(crate) struct Stall {
    pub(crate) site: CallSite,
    pub(crate) seq: Option<u64>,
    /// Those that it waits for, and the same as ranks of the group.
    pub(crate) ranks: NamedRanks,
    pub(crate) awaited: Vec<Rank>,
    pub(crate) since: Instant,
    pub(crate) is_background: bool,
}

impl Stall {
    pub(crate) fn to_wait(&self, group: GroupId, members: &[Peer], now: Instant) -> Wait {
        Wait {
            group,
            site: self.site.clone(),
            seq: self.seq,
            members: members.iter().copied().collect(),
            awaited: self.awaited.iter().map(|&rank| members[rank]).collect(),
            waited: now - self.since,
            is_background: self.is_background,
            is_cuda: false,
        }
    }
}

/// Sums since the node began.
#[derive(Clone, Default)]
struct Totals {
    in_calls: Duration,
    waits: BTreeMap<Peer, WaitSums>,
}

#[derive(Default)]
pub(super) struct Usage {
    totals: Totals,
    samples: VecDeque<(Instant, Totals)>,
}

impl Usage {
    pub(super) fn add_in_calls(&mut self, time: Duration) {
        self.totals.in_calls += time;
    }
}

impl Protocol {
    /// Records the long wait of the waiter with this `key`, or that it has ended.
    pub(crate) fn set_stall(&mut self, id: GroupId, key: usize, stall: Option<Stall>) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        group.stalls.remove(&key);
        group.stalls.extend(stall.map(|stall| (key, stall)));
    }

    /// This rank's long waits in a group.
    pub(crate) fn stalls(&self, id: GroupId) -> impl Iterator<Item = &Stall> {
        self.groups.get(&id).into_iter().flat_map(|group| group.stalls.values())
    }

    /// Notes a wait that ended when `ranks` came. The time of a collective is counted elsewhere.
    pub(crate) fn note_wait(
        &mut self,
        id: GroupId,
        ranks: &[Rank],
        time: Duration,
        is_message: bool,
    ) {
        let (Some(group), seconds) = (self.groups.get(&id), time.as_secs_f64()) else { return };
        for &rank in ranks.iter().filter(|_| ranks.len() <= MOST_AWAITED) {
            let sums = self.usage.totals.waits.entry(group.members[rank]).or_default();
            *sums = WaitSums(sums.0 + seconds, sums.1 + seconds * seconds);
        }
        self.usage.add_in_calls(if is_message { time } else { Duration::ZERO });
    }

    /// Returns whether this rank has been in any call since the last sample.
    pub(crate) fn sample(&mut self) -> bool {
        let (now, totals) = (self.links.now, self.totals());
        let samples = &mut self.usage.samples;
        let is_active = samples.back().is_none_or(|(_, last)| last.in_calls != totals.in_calls);
        samples.retain(|(at, _)| now - *at <= WINDOWS[1] + SAMPLE_INTERVAL);
        samples.push_back((now, totals));
        is_active
    }

    fn totals(&mut self) -> Totals {
        let counts = self.groups.values().map(|group| group.state.take_busy()).sum();
        self.usage.add_in_calls(Calibration::now().duration(counts));
        self.usage.totals.clone()
    }

    fn load(&self, totals: &Totals, window: Duration) -> Load {
        let (now, samples) = (self.links.now, &self.usage.samples);
        let sample = samples.iter().rfind(|(at, _)| now - *at >= window).or(samples.front());
        let Some((at, earlier)) = sample else { return Load::default() };
        let since = |(&peer, sums): (&Peer, &WaitSums)| {
            let before = earlier.waits.get(&peer).copied().unwrap_or_default();
            (sums.0 > before.0).then_some((peer, WaitSums(sums.0 - before.0, sums.1 - before.1)))
        };
        let mut waits = Vec::from_iter(totals.waits.iter().filter_map(since));
        waits.sort_by(|a, b| b.1.0.total_cmp(&a.1.0));
        waits.truncate(REPORTED_PEERS);
        Load { window: now - *at, in_calls: totals.in_calls - earlier.in_calls, waits }
    }

    /// Whether this rank is the first of all that it shares an unbroken group with.
    pub(crate) fn is_first(&self) -> bool {
        let mut working =
            self.groups.values().filter(|it| it.is_made() && !it.closed && it.fault.is_none());
        working.all(|group| group.members.iter().min() == Some(&group.members[group.rank]))
    }

    /// All but the calls, the stack and the time.
    pub(crate) fn report(&mut self) -> Report {
        let totals = self.totals();
        let open = || self.groups.values().filter(|group| group.is_made() && !group.closed);
        let waits = open().flat_map(|group| group.stalls.values().map(move |it| (group, it)));
        let waits = waits.map(|(group, it)| it.to_wait(group.id, &group.members, self.links.now));
        let broken = self.groups.values().filter_map(|it| Some((it.broke_at?, it.fault.as_ref()?)));
        let fault = broken.max_by_key(|(at, _)| *at);
        let has_recovered = fault.is_some_and(|(at, _)| open().any(|it| it.made_at > Some(at)));
        Report {
            groups: open().map(|group| group.state.report(group.id, &group.name)).collect(),
            waits: waits.collect(),
            fault: fault.filter(|_| !has_recovered).map(|(_, fault)| fault.error.to_string()),
            has_recovered,
            loads: WINDOWS.map(|window| self.load(&totals, window)),
            ..Report::default()
        }
    }
}
