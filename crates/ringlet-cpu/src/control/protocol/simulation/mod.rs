//! Whole jobs on a seeded network and virtual time. A failure prints its seed.

mod network;

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringlet_sys::descriptors::EXHAUSTED;
use ringlet_work::{CallSite, Error, NamedRanks, Rank};

use self::network::{Fault, GROUP, Network, SILENCE_LIMIT};
use super::{Decision, FailureDetector, GroupState, LinkEvent, Links, Protocol, Purpose};

const SEEDS: u64 = 200;
const SECOND: Duration = Duration::from_secs(1);
const AT_ONCE: Duration = Duration::ZERO;

/// A job of 3 to 12 ranks, on at least `hosts` hosts and at most 4.
fn job<'a, T>(seed: u64, hosts: usize) -> Network<'a, T> {
    println!("seed {seed}");
    let mut rng = Rng::with_seed(seed);
    let (size, hosts) = (rng.usize(3..=12), rng.usize(hosts..=4));
    let mut placement: Vec<_> = (0..size).map(|rank| rank % hosts).collect();
    rng.shuffle(&mut placement);
    Network::new(rng, &placement)
}

fn large_job<'a, T>(size: usize) -> Network<'a, T> {
    Network::new(Rng::with_seed(1), &Vec::from_iter((0..size).map(|rank| rank / 8)))
}

fn site() -> CallSite {
    CallSite { group: "0".into(), call: "barrier".into(), seq: Some(1) }
}

fn name(ranks: &[Rank]) -> NamedRanks {
    NamedRanks::unmet(ranks.iter().copied())
}

/// A local failure, as all members report it.
fn bug_on(rank: Rank) -> Error {
    Error::bug().on_rank("0", name(&[rank]))
}

/// A collective that waits for `awaited` until the group breaks.
fn call(seq: u64, awaited: Rank) -> impl FnMut(&mut Protocol, &GroupState) -> Option<Error> {
    let mut detector = FailureDetector::default();
    move |protocol, state| {
        if let Some((ranks, how)) = detector.poll(protocol, GROUP, &[awaited], Some(seq)) {
            protocol.fail(GROUP, Error::PeerLost { site: site().into(), ranks: name(&ranks), how });
        }
        state.check().err()
    }
}

/// Each rank waits for the next, as in a ring, from some time in the first second on.
fn wait_in_a_ring(network: &mut Network<'_, Error>) {
    let size = network.ranks.len();
    for rank in 0..size {
        let at = network.some_time(SECOND);
        network.spawn(rank, at, call(1, (rank + 1) % size));
    }
}

fn shrink(network: &mut Network<'_, Decision>, rank: Rank, timeout: Duration) {
    shrink_without(network, rank, Vec::new(), timeout);
}

fn shrink_without(
    network: &mut Network<'_, Decision>,
    rank: Rank,
    excluded: Vec<Rank>,
    timeout: Duration,
) {
    let (at, mut begun) = (network.some_time(SECOND), false);
    network.spawn(rank, at, move |protocol, _| {
        if !std::mem::replace(&mut begun, true) {
            protocol.start_shrink(GROUP, &excluded);
        }
        protocol.poll_shrink(GROUP, timeout)
    });
}

fn stop_for_a_while<T>(network: &mut Network<'_, T>, longest: Duration) {
    let rank = network.rng.usize(..network.ranks.len());
    let (at, length) = (network.some_time(SECOND), longest.mul_f64(network.rng.f64()));
    network.inject(at, Fault::Stop(rank));
    network.inject(at + length, Fault::Resume(rank));
}

#[test]
fn no_rank_is_condemned_for_stops_resets_or_a_short_cut() {
    for seed in 0..SEEDS {
        let mut network = job(seed, 1);
        wait_in_a_ring(&mut network);
        for _ in 0..8 {
            stop_for_a_while(&mut network, 3 * SILENCE_LIMIT);
            let (rank, at) = (network.rng.usize(..network.ranks.len()), network.some_time(SECOND));
            network.inject(at, Fault::Reset(rank));
        }
        let at = network.some_time(SECOND);
        network.inject(at, Fault::Cut(0, 1));
        network.inject(at + SILENCE_LIMIT.mul_f64(0.7), Fault::Heal(0, 1));
        network.run_until(5 * SILENCE_LIMIT);
        for (rank, process) in network.living() {
            assert_eq!(process.outcome, None, "rank {rank}");
            for peer in 0..network.ranks.len() {
                let loss = process.protocol.links.loss(peer);
                assert!(loss.is_none(), "rank {rank} of rank {peer}: {loss:?}");
            }
        }
    }
}

#[test]
fn all_name_the_dead_rank_and_none_a_neighbour_that_gave_up_first() {
    for seed in 0..SEEDS {
        let mut network = job(seed, 1);
        wait_in_a_ring(&mut network);
        network.ranks.iter_mut().for_each(|process| process.exits = network.rng.bool());
        let (victim, at) = (network.rng.usize(..network.ranks.len()), network.some_time(SECOND));
        network.inject(at, Fault::Kill(victim));
        network.run_until(2 * SECOND);
        for (rank, process) in network.ranks.iter().enumerate().filter(|(rank, _)| *rank != victim)
        {
            let (error, _) =
                process.outcome.as_ref().unwrap_or_else(|| panic!("rank {rank} hangs"));
            assert_eq!(error.ranks(), [victim], "rank {rank}: {error}");
            assert!(error.to_string().contains("has ended"), "{error}");
        }
    }
}

#[test]
fn the_first_cause_wins_over_the_exit_of_the_rank_that_met_it() {
    for (seed, hosts) in (0..SEEDS).zip([[0, 0, 0], [0, 1, 2]].into_iter().cycle()) {
        let mut network = Network::new(Rng::with_seed(seed), &hosts);
        // Rank 0 has time to tell only rank 1, to which it has a link.
        network.spawn(1, AT_ONCE, call(1, 0));
        network.spawn(0, SECOND, |protocol, state| {
            protocol.fail(GROUP, Error::bug());
            state.check().err()
        });
        network.inject(SECOND, Fault::Kill(0));
        network.spawn(2, SECOND, call(1, 0));
        network.run_until(2 * SECOND);
        assert_eq!(network.ranks[2].state.check(), Err(bug_on(0)), "seed {seed}");
    }
}

#[test]
fn a_host_that_falls_silent_is_named_in_time_but_not_taken_for_dead() {
    for seed in 0..SEEDS {
        let mut network = job(seed, 2);
        wait_in_a_ring(&mut network);
        let cut_at = network.some_time(SECOND);
        (1..4).for_each(|host| network.inject(cut_at, Fault::Cut(0, host)));
        network.run_until(SILENCE_LIMIT + 2 * SECOND);
        for (rank, process) in network.living() {
            let (error, at) =
                process.outcome.as_ref().unwrap_or_else(|| panic!("rank {rank} hangs"));
            let is_beyond = |&peer: &Rank| (network.ranks[peer].host == 0) != (process.host == 0);
            assert!(*at >= SILENCE_LIMIT && error.ranks().iter().all(is_beyond), "{at:?}: {error}");
            assert!(error.to_string().contains("cannot be reached"), "{error}");
            let mut losses =
                (0..network.ranks.len()).filter_map(|it| process.protocol.links.loss(it));
            assert!(losses.all(|loss| !loss.certain));
        }
    }
}

#[test]
fn a_rank_that_has_left_is_missed_only_in_the_calls_that_it_did_not_make() {
    for (seed, seq) in (0..SEEDS).zip([1, 2].into_iter().cycle()) {
        let mut network = job(seed, 1);
        let (leaves_at, waits_at) = (network.some_time(SECOND), network.some_time(SECOND));
        network.spawn(0, leaves_at, |protocol, state| {
            state.finish(1);
            protocol.leave(GROUP);
            Some(Error::Interrupted)
        });
        network.spawn(1, waits_at, call(seq, 0));
        network.run_until(3 * SECOND);
        let error = network.ranks[1].outcome.as_ref().map(|(error, _)| error.to_string());
        assert_eq!(error.map(|it| it.contains("destroyed the group")), (seq == 2).then_some(true));
    }
}

/// Breaks the group on one rank, with two others dead and one stopped, and nobody waiting.
fn check_that_news_spreads(mut network: Network<'_, ()>) {
    let size = network.ranks.len();
    let mut ranks: Vec<_> = (0..size).collect();
    network.rng.shuffle(&mut ranks);
    let faults = [Fault::Kill(ranks[1]), Fault::Kill(ranks[2]), Fault::Stop(ranks[3])];
    for fault in faults {
        let at = network.some_time(SECOND);
        network.inject(at, fault);
    }
    network.spawn(ranks[0], SECOND / 100, |protocol, _| {
        protocol.fail(GROUP, Error::bug());
        Some(())
    });
    network.run_until(SECOND);
    for (rank, process) in network.living().filter(|(rank, _)| *rank != ranks[3]) {
        assert_eq!(process.state.check(), Err(bug_on(ranks[0])), "rank {rank}");
        assert!(process.dials <= 2 * size.ilog2() as usize + 8, "{} dials", process.dials);
    }
    network.inject(10 * SILENCE_LIMIT, Fault::Resume(ranks[3]));
    network.run_until(10 * SILENCE_LIMIT + SECOND);
    assert_eq!(network.ranks[ranks[3]].state.check(), Err(bug_on(ranks[0])));
}

#[test]
fn news_of_a_fault_goes_around_dead_and_stopped_ranks() {
    let jobs = (0..SEEDS).map(|seed| job(seed, 1));
    jobs.filter(|network| network.ranks.len() > 3).for_each(check_that_news_spreads);
}

#[test]
fn news_reaches_a_thousand_ranks_over_few_links() {
    check_that_news_spreads(large_job(1000));
}

/// The decisions of the living, who must all have one.
fn decisions<'n>(network: &'n Network<'_, Decision>) -> Vec<(Rank, &'n Decision)> {
    let decision = |rank: Rank| network.ranks[rank].outcome.as_ref().map(|(it, _)| (rank, it));
    network
        .living()
        .map(|(it, _)| decision(it).unwrap_or_else(|| panic!("rank {it} hangs")))
        .collect()
}

fn check_that_survivors_agree(mut network: Network<'_, Decision>, deaths: usize) {
    let size = network.ranks.len();
    (0..size).for_each(|rank| shrink(&mut network, rank, 100 * SECOND));
    let first = network.rng.usize(..size);
    network.inject(AT_ONCE, Fault::Kill(first));
    // The low ranks lead, so their deaths matter most.
    for victim in 0..deaths {
        let at = network.some_time(2 * SECOND);
        network.inject(at, Fault::Kill(victim));
    }
    stop_for_a_while(&mut network, 2 * SILENCE_LIMIT);
    network.run_until(4 * SILENCE_LIMIT);
    let decisions = decisions(&network);
    for (rank, decision) in &decisions {
        assert_eq!(*decision, decisions[0].1, "rank {rank}");
        let Decision::Survivors { ranks, unreachable } = decision else { panic!("{decision:?}") };
        assert!(ranks.contains(rank) && !ranks.contains(&first) && unreachable.is_empty());
    }
}

#[test]
fn survivors_agree_while_leaders_die_and_ranks_stop() {
    (0..5 * SEEDS).for_each(|seed| check_that_survivors_agree(job(seed, 1), seed as usize % 4));
}

#[test]
fn a_thousand_survivors_agree() {
    check_that_survivors_agree(large_job(1000), 2);
}

/// The `excluded` are stopped while the others agree. Then they wake, and try to shrink too.
fn check_that_the_excluded_are_told(mut network: Network<'_, Decision>, excluded: &[Rank]) {
    let size = network.ranks.len();
    for rank in 0..size {
        let mut others = excluded.to_vec();
        if excluded.contains(&rank) {
            network.inject(AT_ONCE, Fault::Stop(rank));
            network.inject(5 * SECOND, Fault::Resume(rank));
            others.clear();
        }
        shrink_without(&mut network, rank, others, 100 * SECOND);
    }
    let ranks = Vec::from_iter((0..size).filter(|rank| !excluded.contains(rank)));
    network.run_until(3 * SECOND);
    assert!(ranks.iter().all(|&rank| network.ranks[rank].outcome.is_some()), "some have waited");
    network.run_until(7 * SECOND);
    let expected = Decision::Survivors { ranks, unreachable: excluded.to_vec() };
    decisions(&network).iter().for_each(|(rank, it)| assert_eq!(**it, expected, "rank {rank}"));
}

#[test]
fn excluded_ranks_are_not_waited_for_and_hear_of_it_when_they_wake() {
    for seed in 0..SEEDS {
        let mut network = job(seed, 1);
        let size = network.ranks.len();
        let excluded = BTreeSet::from([network.rng.usize(..size), network.rng.usize(..size)]);
        check_that_the_excluded_are_told(network, &Vec::from_iter(excluded));
    }
}

#[test]
fn a_thousand_ranks_exclude_their_leader() {
    check_that_the_excluded_are_told(large_job(1000), &[0, 1, 500]);
}

#[test]
fn the_ranks_of_a_silent_host_are_given_up_together() {
    let mut network = large_job(40);
    (1..5).for_each(|host| network.inject(AT_ONCE, Fault::Cut(0, host)));
    (8..40).for_each(|rank| shrink(&mut network, rank, 100 * SECOND));
    network.run_until(SILENCE_LIMIT + 3 * SECOND);
    let expected = Decision::Survivors { ranks: (8..40).collect(), unreachable: (0..8).collect() };
    for process in &network.ranks[8..] {
        assert_eq!(process.outcome.as_ref().map(|(decision, _)| decision), Some(&expected));
    }
}

#[test]
fn no_cuts_leave_two_groups_that_go_on_or_a_rank_that_waits() {
    for seed in 0..SEEDS {
        let mut network = job(seed, 2);
        (0..network.ranks.len()).for_each(|rank| shrink(&mut network, rank, 10 * SILENCE_LIMIT));
        for (a, b) in (0..4).flat_map(|a| (0..a).map(move |b| (a, b))) {
            if network.rng.bool() {
                let at = network.some_time(SECOND);
                network.inject(at, Fault::Cut(a, b));
                let length = SILENCE_LIMIT.mul_f64(20.0 * network.rng.f64());
                network.inject(at + length, Fault::Heal(a, b));
            }
        }
        network.run_until(25 * SILENCE_LIMIT);
        let (decisions, mut going_on) = (decisions(&network), BTreeSet::new());
        for &(_, decision) in &decisions {
            // A group goes on if it has a majority, and all its members come to its barrier.
            if let Decision::Survivors { ranks, unreachable } = decision
                && ranks.len() > unreachable.len()
                && ranks.iter().all(|&rank| decisions[rank].1 == decision)
            {
                going_on.insert(ranks);
            }
        }
        assert!(going_on.len() <= 1, "{going_on:?}");
    }
}

#[test]
fn a_live_rank_that_does_not_shrink_is_named() {
    for seed in 0..SEEDS {
        let mut network = job(seed, 1);
        let size = network.ranks.len();
        let absent = network.rng.usize(..size);
        (0..size).filter(|&it| it != absent).for_each(|it| shrink(&mut network, it, 2 * SECOND));
        network.run_until(6 * SECOND);
        for (rank, process) in network.living().filter(|(rank, _)| *rank != absent) {
            let decision = process.outcome.as_ref().map(|(decision, _)| decision);
            assert_eq!(decision, Some(&Decision::Absent(vec![absent])), "rank {rank}");
        }
    }
}

/// Fails every dial with `error` for twice the silence limit, and returns the verdict.
fn loss_after(error: impl Fn() -> io::Error) -> Option<super::Loss> {
    let (start, target) = (Instant::now(), (1, Purpose::Control));
    let mut protocol = Protocol::new(Links::new(vec![None; 2], SILENCE_LIMIT, start), name(&[0]));
    protocol.links.dial(target);
    loop {
        protocol.handle(LinkEvent::DialFailed(target, error()));
        match protocol.links.next_timeout() {
            Some(due) if due < start + 2 * SILENCE_LIMIT => protocol.links.now = due,
            _ => return protocol.links.loss(1).cloned(),
        }
        protocol.handle(LinkEvent::Timeout);
    }
}

#[test]
fn no_peer_is_blamed_for_a_lack_of_descriptors_or_a_full_backlog() {
    assert!(loss_after(|| io::ErrorKind::HostUnreachable.into()).is_some());
    assert!(loss_after(|| EXHAUSTED.into()).is_none());
    assert!(loss_after(|| io::ErrorKind::WouldBlock.into()).is_none());
}
