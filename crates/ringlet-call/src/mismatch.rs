//! Who is at fault when ranks disagree. Every rank runs this on the same reports, and so
//! reports the same error.

use std::collections::HashMap;
use std::hash::Hash;

use ringlet_work::{CallSite, Error, Namer, Rank};
use serde::{Deserialize, Serialize};

use crate::{CallMetadata, Signature};

/// What one rank says of its call, after the fingerprints have shown a disagreement.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MismatchReport {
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

impl MismatchReport {
    /// `offered[r]` is what rank r sends to this rank, in elements. It is empty if the
    /// signatures differ.
    pub fn new(call: &CallMetadata, offered: &[u64]) -> Self {
        let dispute = offered.iter().enumerate().find_map(|(source, &sent)| {
            let expected = call.counts.get(source)?.1?;
            (sent != expected).then_some(Dispute { source, sent, expected })
        });
        let counts = call.counts.iter().take(offered.len()).flat_map(|&(to, from)| [to, from]);
        Self { signature: call.signature, usual_count: most_common(counts.flatten()), dispute }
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

/// The error for a call whose ranks gave `reports`.
pub fn explain_mismatch(site: CallSite, reports: &[MismatchReport], name: Namer<'_>) -> Error {
    let same_call = reports.windows(2).all(|pair| pair[0].signature == pair[1].signature);
    let explain = if same_call { disputed_counts } else { differing_calls };
    let (ranks, calls) = explain(reports, name);
    Error::Mismatch { site: site.into(), ranks: name(&ranks), calls }
}

/// The error for a message that does not fit its receive. Each end is a rank and its claim.
pub fn message_mismatch(
    site: CallSite,
    sent: (Rank, &str),
    expected: (Rank, &str),
    name: Namer<'_>,
) -> Error {
    let line = |(rank, claim), verb| format!("{} {verb} {claim}", name(&[rank]));
    let calls = vec![line(sent, "sends"), line(expected, "expects")];
    Error::Mismatch { site: site.into(), ranks: name(&[sent.0, expected.0]), calls }
}

fn differing_calls(reports: &[MismatchReport], name: Namer<'_>) -> (Vec<Rank>, Vec<String>) {
    let usual = most_common(reports.iter().map(|report| report.signature));
    let mut by_signature: HashMap<Signature, Vec<Rank>> = HashMap::new();
    for (rank, report) in reports.iter().enumerate() {
        by_signature.entry(report.signature).or_default().push(rank);
    }
    let mut by_signature: Vec<_> = by_signature.into_iter().collect();
    by_signature.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
    let odd = by_signature.iter().filter(|(signature, _)| Some(*signature) != usual);
    let lines = by_signature.iter().map(|(call, ranks)| format!("{} called {call}", name(ranks)));
    (odd.flat_map(|(_, ranks)| ranks.iter().copied()).collect(), lines.collect())
}

/// Of the two ends of a dispute, the one that keeps to the usual count is taken to be right.
fn disputed_counts(reports: &[MismatchReport], name: Namer<'_>) -> (Vec<Rank>, Vec<String>) {
    let usual = most_common(reports.iter().filter_map(|report| report.usual_count));
    let (mut ranks, mut lines) = (Vec::new(), Vec::new());
    for (receiver, report) in reports.iter().enumerate() {
        let dispute = report.dispute.filter(|dispute| dispute.source < reports.len());
        let Some(Dispute { source, sent, expected }) = dispute else { continue };
        ranks.extend((Some(sent) != usual).then_some(source));
        ranks.extend((Some(expected) != usual).then_some(receiver));
        let (call, sender, receiver) = (report.signature, name(&[source]), name(&[receiver]));
        lines.push(format!(
            "in {call}, {sender} sends {sent} elements to {receiver}, which expects {expected}"
        ));
    }
    (ranks, lines)
}
