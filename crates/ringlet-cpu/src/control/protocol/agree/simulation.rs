//! Agreements on a seeded in-memory network, with a kill or a cut at every step.

use std::collections::VecDeque;

use super::*;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill(Rank),
    Cut(Rank, Rank),
    /// Cuts every link between the ranks below this one and the rest.
    Split(Rank),
}

struct Network {
    agreements: Vec<Agreement>,
    dead: BTreeSet<Rank>,
    cuts: BTreeSet<(Rank, Rank)>,
    links: BTreeMap<(Rank, Rank), VecDeque<AgreeMessage>>,
}

enum Event {
    Deliver(Rank, Rank),
    Notice { rank: Rank, lost: Rank },
}

impl Network {
    fn inject(&mut self, fault: Fault, rng: &mut fastrand::Rng) {
        let size = self.agreements.len();
        match fault {
            Fault::Kill(rank) => {
                self.dead.insert(rank);
                // Some of what it sent still arrives.
                let own = self.links.iter_mut().filter(|((from, _), _)| *from == rank);
                own.for_each(|(_, agree_messages)| {
                    agree_messages.truncate(rng.usize(0..=agree_messages.len()))
                });
            }
            Fault::Cut(a, b) => self.cuts.extend([(a, b), (b, a)]),
            Fault::Split(at) => {
                for (a, b) in (0..at).flat_map(|a| (at..size).map(move |b| (a, b))) {
                    self.inject(Fault::Cut(a, b), rng);
                }
            }
        }
    }

    fn living(&self) -> impl Iterator<Item = Rank> {
        (0..self.agreements.len()).filter(|rank| !self.dead.contains(rank))
    }

    fn step(&mut self, rank: Rank) {
        for (to, message) in self.agreements[rank].step() {
            self.links.entry((rank, to)).or_default().push_back(message);
        }
    }

    fn possible_events(&self) -> Vec<Event> {
        let open = |link: &(Rank, Rank)| !self.cuts.contains(link) && !self.dead.contains(&link.1);
        let loaded = self
            .links
            .iter()
            .filter(|(link, agree_messages)| open(link) && !agree_messages.is_empty());
        let mut events: Vec<_> = loaded.map(|(&(from, to), _)| Event::Deliver(from, to)).collect();
        for rank in self.living().filter(|&rank| self.agreements[rank].decision().is_none()) {
            let lost =
                self.agreements[rank].awaited().into_iter().filter(|&peer| !open(&(rank, peer)));
            events.extend(lost.map(|lost| Event::Notice { rank, lost }));
        }
        events
    }

    fn happen(&mut self, event: Event) {
        match event {
            Event::Deliver(from, to) => {
                let message = self.links.get_mut(&(from, to)).unwrap().pop_front().unwrap();
                self.agreements[to].heard(from, message);
                self.step(to);
            }
            Event::Notice { rank, lost } => {
                let certain = self.dead.contains(&lost) && !self.cuts.contains(&(rank, lost));
                self.agreements[rank].saw_lost(lost, certain);
                self.step(rank);
            }
        }
    }
}

/// Runs until nothing can happen. Returns `None` if that was before step `when`.
fn run(size: usize, first_victim: Rank, fault: Fault, when: usize, seed: u64) -> Option<Network> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut network = Network {
        agreements: (0..size).map(|rank| Agreement::new(rank, size)).collect(),
        dead: BTreeSet::from([first_victim]),
        cuts: BTreeSet::new(),
        links: BTreeMap::new(),
    };
    network.living().collect::<Vec<_>>().into_iter().for_each(|rank| network.step(rank));
    for step in 0.. {
        if step == when {
            network.inject(fault, &mut rng);
        }
        let mut events = network.possible_events();
        if events.is_empty() {
            return (step >= when).then_some(network);
        }
        network.happen(events.swap_remove(rng.usize(..events.len())));
    }
    None
}

fn at_every_step(faults: impl Fn(usize) -> Vec<Fault>, check: impl Fn(&Network, Fault)) {
    for size in 2..=6 {
        for (first_victim, seed) in
            [0, size - 1].into_iter().flat_map(|v| (0..8).map(move |s| (v, s)))
        {
            for fault in faults(size) {
                let runs = (0..).map_while(|when| run(size, first_victim, fault, when, seed));
                runs.for_each(|network| check(&network, fault));
            }
        }
    }
}

#[test]
fn survivors_agree_whoever_dies_and_whenever() {
    at_every_step(
        |size| (0..size).map(Fault::Kill).collect(),
        |network, fault| {
            let verdicts: Vec<_> =
                network.living().map(|r| network.agreements[r].decision()).collect();
            for decision in &verdicts {
                assert_eq!(decision, &verdicts[0], "{fault:?}");
                let Some(Decision::Survivors { ranks, unreachable }) = decision else {
                    panic!("{decision:?} after {fault:?}")
                };
                assert!(network.living().all(|rank| ranks.contains(&rank)), "{fault:?}");
                assert!(unreachable.is_empty(), "{fault:?}");
            }
        },
    );
}

#[test]
fn no_cut_leaves_two_groups_that_go_on_or_a_rank_that_waits() {
    let cuts = |size: usize| {
        let pairs = (0..size).flat_map(|a| (0..a).map(move |b| Fault::Cut(a, b)));
        pairs.chain((1..size).map(Fault::Split)).collect()
    };
    at_every_step(cuts, |network, fault| {
        let mut going_on = BTreeSet::new();
        for rank in network.living() {
            let decision = network.agreements[rank].decision();
            let Some(Decision::Survivors { ranks, unreachable }) = decision else {
                panic!("rank {rank} has {decision:?} after {fault:?}")
            };
            let all_accept =
                ranks.iter().all(|&other| network.agreements[other].decision() == decision);
            if all_accept && ranks.len() > unreachable.len() {
                going_on.insert(ranks);
            }
        }
        assert!(going_on.len() <= 1, "{going_on:?} after {fault:?}");
    });
}
