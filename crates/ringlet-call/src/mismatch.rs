//! Who is at fault when ranks disagree. Every rank runs this on the same testimonies, and so
//! reports the same error.

use std::collections::HashMap;
use std::hash::Hash;

use ringlet_work::{Error, Rank, RankList, Site};
use serde::{Deserialize, Serialize};

use crate::{Call, Signature};

/// What one rank says of its call, after the stamps have shown a disagreement.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Testimony {
    signature: Signature,
    /// The most common size among this rank's parts.
    usual_count: Option<u64>,
    /// The first part that its sender sizes otherwise than this rank.
    dispute: Option<Dispute>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Dispute {
    source: Rank,
    sent: u64,
    expected: u64,
}

impl Testimony {
    /// `offered[r]` is what [`Call::count_to`] gives on rank r for this rank. It is empty if the
    /// signatures differ.
    pub fn new(call: &Call, offered: &[u64]) -> Self {
        let dispute = offered.iter().enumerate().find_map(|(source, &sent)| {
            let expected = call.count_from(source)?;
            (sent != expected).then_some(Dispute { source, sent, expected })
        });
        let counts = (0..offered.len()).flat_map(|r| [call.count_to(r), call.count_from(r)]);
        Self { signature: call.signature(), usual_count: most_common(counts.flatten()), dispute }
    }
}

/// `None` on a tie.
fn most_common<T: Copy + Eq + Hash>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut votes = HashMap::new();
    values.for_each(|value| *votes.entry(value).or_insert(0usize) += 1);
    let most = votes.values().copied().max()?;
    let mut winners = votes.into_iter().filter(|(_, count)| *count == most);
    let (winner, _) = winners.next()?;
    winners.next().is_none().then_some(winner)
}

/// The error for a call whose ranks, labelled `global_ranks`, gave `testimonies`.
pub fn explain_mismatch(site: Site, testimonies: &[Testimony], global_ranks: &[Rank]) -> Error {
    let same_call = testimonies.windows(2).all(|pair| pair[0].signature == pair[1].signature);
    let explain = if same_call { disputed_counts } else { differing_calls };
    let (mut ranks, calls) = explain(testimonies, global_ranks);
    ranks.sort_unstable();
    ranks.dedup();
    Error::Mismatch { site: site.into(), ranks, calls }
}

fn differing_calls(testimonies: &[Testimony], global_ranks: &[Rank]) -> (Vec<Rank>, Vec<String>) {
    let usual = most_common(testimonies.iter().map(|testimony| testimony.signature));
    let mut camps: HashMap<Signature, Vec<Rank>> = HashMap::new();
    for (testimony, &rank) in testimonies.iter().zip(global_ranks) {
        camps.entry(testimony.signature).or_default().push(rank);
    }
    let mut camps: Vec<_> = camps.into_iter().collect();
    camps.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
    let odd = camps.iter().filter(|(signature, _)| Some(*signature) != usual);
    let lines = camps.iter().map(|(call, ranks)| format!("{} called {call}", RankList(ranks)));
    (odd.flat_map(|(_, ranks)| ranks.iter().copied()).collect(), lines.collect())
}

/// Of the two ends of a dispute, the one that keeps to the usual count is taken to be right.
fn disputed_counts(testimonies: &[Testimony], global_ranks: &[Rank]) -> (Vec<Rank>, Vec<String>) {
    let usual = most_common(testimonies.iter().filter_map(|testimony| testimony.usual_count));
    let (mut ranks, mut lines) = (Vec::new(), Vec::new());
    for (testimony, &receiver) in testimonies.iter().zip(global_ranks) {
        let Some(Dispute { source, sent, expected }) = testimony.dispute else { continue };
        let Some(&sender) = global_ranks.get(source) else { continue };
        ranks.extend((Some(sent) != usual).then_some(sender));
        ranks.extend((Some(expected) != usual).then_some(receiver));
        lines.push(format!(
            "in {}, rank {sender} sends {sent} elements to rank {receiver}, which expects {expected}",
            testimony.signature
        ));
    }
    (ranks, lines)
}
