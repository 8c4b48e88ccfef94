//! Ballots on a seeded in-memory network, with a kill or a cut at every step.

use std::collections::VecDeque;

use super::*;

#[derive(Clone, Copy, Debug)]
enum Mishap {
    Kill(Rank),
    Cut(Rank, Rank),
    /// Cuts every link between the ranks below this one and the rest.
    Split(Rank),
}

struct Network {
    ballots: Vec<Ballot>,
    dead: BTreeSet<Rank>,
    cuts: BTreeSet<(Rank, Rank)>,
    links: BTreeMap<(Rank, Rank), VecDeque<Note>>,
}

enum Event {
    Deliver(Rank, Rank),
    Notice { rank: Rank, lost: Rank },
}

impl Network {
    fn strike(&mut self, mishap: Mishap, rng: &mut fastrand::Rng) {
        let size = self.ballots.len();
        match mishap {
            Mishap::Kill(rank) => {
                self.dead.insert(rank);
                // Some of what it sent still arrives.
                let own = self.links.iter_mut().filter(|((from, _), _)| *from == rank);
                own.for_each(|(_, notes)| notes.truncate(rng.usize(0..=notes.len())));
            }
            Mishap::Cut(a, b) => self.cuts.extend([(a, b), (b, a)]),
            Mishap::Split(at) => {
                for (a, b) in (0..at).flat_map(|a| (at..size).map(move |b| (a, b))) {
                    self.strike(Mishap::Cut(a, b), rng);
                }
            }
        }
    }

    fn living(&self) -> impl Iterator<Item = Rank> {
        (0..self.ballots.len()).filter(|rank| !self.dead.contains(rank))
    }

    fn step(&mut self, rank: Rank) {
        for (to, note) in self.ballots[rank].step() {
            self.links.entry((rank, to)).or_default().push_back(note);
        }
    }

    fn possible_events(&self) -> Vec<Event> {
        let open = |link: &(Rank, Rank)| !self.cuts.contains(link) && !self.dead.contains(&link.1);
        let loaded = self.links.iter().filter(|(link, notes)| open(link) && !notes.is_empty());
        let mut events: Vec<_> = loaded.map(|(&(from, to), _)| Event::Deliver(from, to)).collect();
        for rank in self.living().filter(|&rank| self.ballots[rank].verdict().is_none()) {
            let lost =
                self.ballots[rank].awaited().into_iter().filter(|&peer| !open(&(rank, peer)));
            events.extend(lost.map(|lost| Event::Notice { rank, lost }));
        }
        events
    }

    fn happen(&mut self, event: Event) {
        match event {
            Event::Deliver(from, to) => {
                let note = self.links.get_mut(&(from, to)).unwrap().pop_front().unwrap();
                self.ballots[to].heard(from, note);
                self.step(to);
            }
            Event::Notice { rank, lost } => {
                let certain = self.dead.contains(&lost) && !self.cuts.contains(&(rank, lost));
                self.ballots[rank].saw_lost(lost, certain);
                self.step(rank);
            }
        }
    }
}

/// Runs until nothing can happen. Returns `None` if that was before step `when`.
fn run(size: usize, first_victim: Rank, mishap: Mishap, when: usize, seed: u64) -> Option<Network> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut network = Network {
        ballots: (0..size).map(|rank| Ballot::new(rank, size)).collect(),
        dead: BTreeSet::from([first_victim]),
        cuts: BTreeSet::new(),
        links: BTreeMap::new(),
    };
    network.living().collect::<Vec<_>>().into_iter().for_each(|rank| network.step(rank));
    for step in 0.. {
        if step == when {
            network.strike(mishap, &mut rng);
        }
        let mut events = network.possible_events();
        if events.is_empty() {
            return (step >= when).then_some(network);
        }
        network.happen(events.swap_remove(rng.usize(..events.len())));
    }
    None
}

fn at_every_step(mishaps: impl Fn(usize) -> Vec<Mishap>, check: impl Fn(&Network, Mishap)) {
    for size in 2..=6 {
        for (first_victim, seed) in
            [0, size - 1].into_iter().flat_map(|v| (0..8).map(move |s| (v, s)))
        {
            for mishap in mishaps(size) {
                let runs = (0..).map_while(|when| run(size, first_victim, mishap, when, seed));
                runs.for_each(|network| check(&network, mishap));
            }
        }
    }
}

#[test]
fn survivors_agree_whoever_dies_and_whenever() {
    at_every_step(
        |size| (0..size).map(Mishap::Kill).collect(),
        |network, mishap| {
            let verdicts: Vec<_> = network.living().map(|r| network.ballots[r].verdict()).collect();
            for verdict in &verdicts {
                assert_eq!(verdict, &verdicts[0], "{mishap:?}");
                let Some(Verdict::Survivors { ranks, unreachable }) = verdict else {
                    panic!("{verdict:?} after {mishap:?}")
                };
                assert!(network.living().all(|rank| ranks.contains(&rank)), "{mishap:?}");
                assert!(unreachable.is_empty(), "{mishap:?}");
            }
        },
    );
}

#[test]
fn no_cut_leaves_two_groups_that_go_on_or_a_rank_that_waits() {
    let cuts = |size: usize| {
        let pairs = (0..size).flat_map(|a| (0..a).map(move |b| Mishap::Cut(a, b)));
        pairs.chain((1..size).map(Mishap::Split)).collect()
    };
    at_every_step(cuts, |network, mishap| {
        let mut going_on = BTreeSet::new();
        for rank in network.living() {
            let verdict = network.ballots[rank].verdict();
            let Some(Verdict::Survivors { ranks, unreachable }) = verdict else {
                panic!("rank {rank} has {verdict:?} after {mishap:?}")
            };
            let all_accept = ranks.iter().all(|&other| network.ballots[other].verdict() == verdict);
            if all_accept && ranks.len() > unreachable.len() {
                going_on.insert(ranks);
            }
        }
        assert!(going_on.len() <= 1, "{going_on:?} after {mishap:?}");
    });
}
