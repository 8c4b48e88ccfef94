//! Finds who holds up a call, by asking the members' nodes what their ranks are doing.
//!
//! On one host a waiter sees who is missing. Between hosts it sees only the neighbour that it
//! waits for, who may be waiting too, so it asks all. In a large group the higher ranks hold back,
//! and use the answer that a lower one passes around.

use std::time::Duration;

use ringlet_work::{Deadline, Error, Interrupt, Rank, Result, TICK};

use crate::membership::Membership;
use crate::node::{Laggards, Message, Papers};

/// A group with more ranks than this does not have them all ask each other.
const SMALL_GROUP: usize = 32;

/// Who holds up collective `seq`, or a message if that is `None`. The caller waits for `awaited`.
pub(super) fn laggards(
    group: &Membership,
    seq: Option<u64>,
    awaited: &[Rank],
    interrupt: Interrupt<'_>,
) -> Result<Laggards> {
    let one_host = group.is_on_one_host();
    let limit = if one_host { 10 * TICK } else { 30 * TICK };
    let Some(seq) = seq else {
        return Ok(summarise(group, 0, ask(group, awaited, limit, interrupt)?));
    };
    let is_large = !one_host && group.seat.size > SMALL_GROUP;
    if is_large {
        let turn = 4 * TICK * (group.seat.rank + 1).ilog2();
        let passed_on = |papers: &mut Papers| {
            let (when, laggards) = papers.laggards.as_ref()?;
            (laggards.seq == seq && when.elapsed() < 100 * TICK).then(|| laggards.clone())
        };
        if let Some(laggards) = await_papers(group, turn, interrupt, passed_on)? {
            return Ok(laggards);
        }
    }
    let suspects = if one_host { awaited.to_vec() } else { group.others().collect() };
    let mut answers = ask(group, &suspects, limit, interrupt)?;
    let is_absent = |answer: &Answer| answer.entered.is_none_or(|entered| entered < seq);
    let any_absent = answers.iter().any(is_absent);
    answers.retain(
        |answer| if any_absent { is_absent(answer) } else { awaited.contains(&answer.rank) },
    );
    let laggards = summarise(group, seq, answers);
    if is_large {
        group.node.gossip(group.id, &group.desk, &Message::Laggards(laggards.clone()), false);
    }
    Ok(laggards)
}

struct Answer {
    rank: Rank,
    /// The last collective that it entered, if it said so and has made the group.
    entered: Option<u64>,
    doing: String,
}

fn ask(
    group: &Membership,
    ranks: &[Rank],
    limit: Duration,
    interrupt: Interrupt<'_>,
) -> Result<Vec<Answer>> {
    let number = group.desk.update(|papers| {
        papers.inquiries += 1;
        papers.inquiries
    });
    ranks.iter().for_each(|&rank| group.send(rank, Message::Inquiry { number }, None));
    let answer = |papers: &Papers, rank: Rank| {
        let peer = group.peers[rank];
        let (entered, doing) = match (papers.reports.get(&peer), papers.left.get(&peer)) {
            (_, Some(&finished)) => (finished, "has left the group".into()),
            (Some((to, report)), _) if *to >= number => (report.entered, report.doing.clone()),
            _ => (None, format!("is gone: {}", group.node.fate(peer)?.how)),
        };
        Some(Answer { rank, entered, doing })
    };
    await_papers(group, limit, interrupt, |papers| {
        ranks.iter().all(|&rank| answer(papers, rank).is_some()).then_some(())
    })?;
    let silence = "does not answer: its process may be stopped, or its host out of reach";
    let silent = |rank| Answer { rank, entered: None, doing: silence.into() };
    let papers = group.desk.papers();
    Ok(ranks.iter().map(|&rank| answer(&papers, rank).unwrap_or_else(|| silent(rank))).collect())
}

fn summarise(group: &Membership, seq: u64, answers: Vec<Answer>) -> Laggards {
    let label = |answer: &Answer| group.global_ranks[answer.rank];
    let line = |answer: &Answer| format!("rank {} {}", label(answer), answer.doing);
    Laggards {
        seq,
        ranks: answers.iter().map(label).collect(),
        doing: answers.iter().map(line).collect(),
    }
}

fn await_papers<T>(
    group: &Membership,
    limit: Duration,
    interrupt: Interrupt<'_>,
    mut find: impl FnMut(&mut Papers) -> Option<T>,
) -> Result<Option<T>> {
    let deadline = Deadline::after(limit);
    loop {
        let found = group.desk.find(deadline.next_nap(), &mut find);
        if found.is_some() || deadline.expired() {
            return Ok(found);
        }
        group.check()?;
        if interrupt() {
            return Err(Error::Interrupted);
        }
    }
}
