//! Surveys of whole jobs on virtual time, and what is made of their answers. A failure prints its
//! seed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringlet_call::OpType;
use ringlet_work::{CallSite, Process};

use super::{BUDGET, FanOut, GREETING_TIME, LONG_WAIT, Picture};
use crate::control::protocol::Peer;
use crate::control::protocol::report::{Answer, GroupReport, Load, Report, Wait, WaitSums};

const SEEDS: u64 = 200;
const STEP: Duration = Duration::from_millis(5);
const MINUTE: Duration = Duration::from_secs(60);

enum Event {
    Connected,
    Greeted,
    Refused,
    Answered(Vec<(Peer, Answer)>),
}

/// Ranks that answer as `job` says, over links with up to 10 ms between their ends.
struct Survey<'a> {
    job: &'a [Answer],
    rng: Rng,
    dials: Vec<usize>,
}

impl Survey<'_> {
    /// What `me` gathers, and when it has.
    fn gather(
        &mut self,
        me: Peer,
        others: Vec<Peer>,
        budget: Duration,
        mut now: Instant,
    ) -> (Vec<(Peer, Answer)>, Instant) {
        let (mut fan_out, mut events) = (FanOut::new(others, budget, now), Vec::new());
        loop {
            for peer in std::mem::take(&mut fan_out.dials) {
                self.dials[me] += 1;
                let round_trip = Duration::from_millis(self.rng.u64(..20));
                let (connected, greeted) = (now + round_trip, now + 3 * round_trip);
                match self.job[peer] {
                    Answer::Report(_) => events.extend([
                        (connected, peer, Event::Connected),
                        (greeted, peer, Event::Greeted),
                    ]),
                    Answer::Stopped => events.push((connected, peer, Event::Connected)),
                    Answer::Ended => events.push((connected, peer, Event::Refused)),
                    Answer::Silent | Answer::Unknown => {}
                }
            }
            for (_, peer, event) in Vec::from_iter(events.extract_if(.., |(at, ..)| *at <= now)) {
                match event {
                    Event::Connected => fan_out.connected(peer),
                    Event::Refused => fan_out.failed(peer, Answer::Ended, now),
                    Event::Answered(answers) => fan_out.answered(peer, answers),
                    Event::Greeted => {
                        let (others, budget) = fan_out.greeted(peer, now);
                        let (answers, at) = self.gather(peer, others, budget, now + 2 * STEP);
                        events.push((at + 2 * STEP, peer, Event::Answered(answers)));
                    }
                }
            }
            if let Some(mut answers) = fan_out.poll(now) {
                answers.push((me, self.job[me].clone()));
                return (answers, now);
            }
            now += STEP;
        }
    }
}

/// What `asker` sees of `job`, how long that took, and the most connections that any rank opened.
fn survey(job: &[Answer], asker: Peer, seed: u64) -> (Picture, Duration, usize) {
    println!("seed {seed}");
    let mut survey = Survey { job, rng: Rng::with_seed(seed), dials: vec![0; job.len()] };
    let (others, start) = ((0..job.len()).filter(|&peer| peer != asker).collect(), Instant::now());
    let (answers, end) = survey.gather(asker, others, BUDGET, start);
    let name =
        |peer| (peer, (peer, Process { host: format!("node{}", peer / 8), pid: peer as u32 }));
    let picture = Picture {
        names: (0..job.len()).map(name).collect(),
        answers: BTreeMap::from_iter(answers),
    };
    (picture, end - start, survey.dials.into_iter().max().unwrap_or(0))
}

/// A rank that has entered `entered` collectives of the group of all.
fn rank(entered: u64, waits: Vec<Wait>) -> Answer {
    let (name, last_op_type) = ("0".into(), OpType::AllReduce);
    let finished = entered - u64::from(waits.iter().any(|wait| wait.site.seq.is_some()));
    let group = GroupReport { id: 0, name, entered, finished, last_op_type, calls: vec![] };
    Answer::Report(Report { groups: vec![group], waits, ..Report::default() }.into())
}

fn wait(size: usize, seq: Option<u64>, awaited: Peer) -> Wait {
    let call = if seq.is_some() { "all_reduce" } else { "recv" }.into();
    Wait {
        group: 0,
        site: CallSite { group: "0".into(), call, seq },
        seq,
        members: (0..size).collect(),
        awaited: [awaited].into_iter().collect(),
        waited: MINUTE,
        is_background: false,
        is_cuda: false,
    }
}

/// Each waits for the next in one collective, as between hosts.
fn ring(size: usize) -> Vec<Answer> {
    (0..size).map(|peer| rank(2, vec![wait(size, Some(2), (peer + 1) % size)])).collect()
}

#[test]
fn a_probe_follows_the_waits_to_the_rank_that_is_late_stopped_or_dead() {
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let size = rng.usize(3..=40);
        let (mut job, culprit, lagger) = (ring(size), rng.usize(..size), rng.usize(..size));
        // It has not got to the collective, and waits for a message.
        job[lagger] = rank(1, vec![wait(size, None, culprit)]);
        let words;
        (job[culprit], words) = [
            (rank(1, vec![]), "is not waiting in any group"),
            (Answer::Stopped, "does not answer"),
            (Answer::Ended, "is gone"),
        ][seed as usize % 3]
            .clone();
        let (picture, ..) = survey(&job, (culprit + 1) % size, seed);
        let [finding] = &picture.findings(LONG_WAIT, None)[..] else { panic!("not one finding") };
        assert_eq!((&finding.culprits[..], finding.is_deadlock), (&[culprit][..], false));
        assert!(finding.lines[0].contains(&format!("holds up {} ranks", size - 1)), "{finding:?}");
        assert!(finding.lines.iter().any(|line| line.contains(words)), "{finding:?}");
    }
}

#[test]
fn one_question_to_a_thousand_ranks_takes_few_connections() {
    let mut job = ring(1000);
    job[777] = rank(1, vec![]);
    let (picture, time, dials) = survey(&job, 3, 0);
    assert_eq!(picture.reports().count(), 1000);
    assert!(dials <= 16 && time < GREETING_TIME, "{dials} connections, {time:?}");
    assert_eq!(picture.findings(LONG_WAIT, None)[0].culprits, [777]);
}

#[test]
fn ranks_that_do_not_answer_hide_no_others() {
    for seed in 0..SEEDS / 10 {
        let (mut job, mut rng) = (ring(1000), Rng::with_seed(seed));
        // Among them the first of a run, through which the answers of the rest were to pass.
        job[1..9].fill(Answer::Silent);
        for how in [Answer::Stopped, Answer::Ended] {
            (0..5).for_each(|_| job[rng.usize(1..1000)] = how.clone());
        }
        let (picture, time, dials) = survey(&job, 0, seed);
        assert!(dials <= 64 && time <= BUDGET + STEP, "{dials} connections, {time:?}");
        for (peer, expected) in job.iter().enumerate() {
            let got = picture.answers.get(&peer).map(std::mem::discriminant);
            assert_eq!(got, Some(std::mem::discriminant(expected)), "rank {peer}");
        }
    }
}

#[test]
fn a_cycle_is_a_deadlock_unless_all_are_in_one_call() {
    let mut job = ring(6);
    let [stuck] = &survey(&job, 0, 0).0.findings(LONG_WAIT, None)[..] else { panic!() };
    assert!(!stuck.is_deadlock && stuck.lines[0].contains("ranks 0-5 have all made all_reduce #2"));
    (job[1], job[4]) = (rank(1, vec![wait(6, None, 4)]), rank(1, vec![wait(6, None, 1)]));
    let [deadlock] = &survey(&job, 0, 0).0.findings(LONG_WAIT, None)[..] else { panic!() };
    assert_eq!((&deadlock.culprits[..], deadlock.is_deadlock), (&[1, 4][..], true));
    assert!(deadlock.lines[0].contains("holds up 6 ranks"), "{deadlock:?}");
}

#[test]
fn a_rank_that_waits_only_briefly_is_itself_the_one_that_is_late() {
    let mut job = ring(3);
    job[1] = rank(1, vec![Wait { waited: LONG_WAIT / 2, ..wait(3, None, 2) }]);
    assert_eq!(survey(&job, 0, 0).0.findings(LONG_WAIT, None)[0].culprits, [1]);
}

#[test]
fn a_rank_that_could_not_be_asked_is_not_blamed() {
    let mut job = ring(4);
    job[3] = rank(1, vec![]);
    let (mut picture, ..) = survey(&job, 0, 0);
    picture.answers.insert(1, Answer::Unknown);
    picture.answers.remove(&2);
    assert_eq!(picture.findings(LONG_WAIT, None)[0].culprits, [3]);
}

#[test]
fn a_rank_with_two_waits_is_told_of_the_one_that_it_asks_about() {
    let mut job = ring(4);
    (job[1], job[3]) = (rank(2, vec![]), rank(1, vec![]));
    let findings = survey(&job, 0, 0).0.findings(LONG_WAIT, Some((0, &wait(4, None, 1))));
    assert_eq!(Vec::from_iter(findings.iter().map(|it| &it.culprits[..])), [[1]]);
}

#[test]
fn gpus_that_are_only_behind_their_hosts_are_not_stuck() {
    for (waited, findings) in [(Duration::from_secs(2), 0), (MINUTE, 1)] {
        let on_gpu = |peer: Peer| Wait { is_cuda: true, waited, ..wait(2, None, 1 - peer) };
        let job = [0, 1].map(|peer| rank(1, vec![on_gpu(peer)]));
        assert_eq!(survey(&job, 0, 0).0.findings(LONG_WAIT, None).len(), findings);
    }
}

/// Each rank's share of time in calls, whom it waits for, and in how many waits of 30 ms.
fn stragglers(ranks: &[(f64, Peer, f64)]) -> Vec<Peer> {
    let window = Duration::from_secs(5);
    let report = |&(in_calls, awaited, count): &(f64, Peer, f64)| {
        let waits = vec![(awaited, WaitSums(0.03 * count, 0.03 * 0.03 * count))];
        let load = Load { window, in_calls: window.mul_f64(in_calls), waits };
        Answer::Report(Report { loads: [load, Load::default()], ..Report::default() }.into())
    };
    let (picture, ..) = survey(&Vec::from_iter(ranks.iter().map(report)), 0, 0);
    picture.stragglers().iter().map(|straggler| straggler.peer).collect()
}

#[test]
fn only_the_rank_at_the_end_of_the_waits_straggles() {
    assert_eq!(stragglers(&[(0.7, 1, 50.0), (0.7, 2, 50.0), (0.4, 0, 0.0)]), [2]);
    // Rank 1 moves its host's data, for as long as rank 0 waits for it.
    assert!(stragglers(&[(0.5, 1, 80.0), (0.5, 2, 10.0), (0.5, 1, 10.0)]).is_empty());
    // Nobody waits for rank 2.
    assert!(stragglers(&[(0.5, 1, 50.0), (0.5, 0, 50.0), (0.0, 0, 0.0)]).is_empty());
}
