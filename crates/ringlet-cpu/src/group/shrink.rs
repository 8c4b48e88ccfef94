//! Makes a group of the ranks that are left, by running a [`Ballot`] over the node's links.

use std::time::Duration;

use ringlet_work::{Deadline, Error, Interrupt, Rank, RankList, Result, TICK};

use super::{Charter, Group, Patience};
use crate::ballot::{Ballot, Note, Verdict};
use crate::membership::Membership;
use crate::node::Message;

/// How much longer than its chair a rank waits, so that it is the chair who names the absent.
const COURTESY: Duration = Duration::from_secs(2);

impl Group {
    /// Agrees with the other survivors on who they are, and returns a group of them,
    /// in the old order. With `need_majority`, they must outnumber the ranks that are out of reach
    /// but may be alive.
    pub fn shrink(&self, need_majority: bool, patience: Patience<'_>) -> Result<Self> {
        self.check_open()?;
        let group = &*self.membership;
        let timeout = patience.timeout.unwrap_or_else(|| self.timeout());
        let verdict = vote(group, timeout, patience.interrupt)?;
        let ranks = survivors(group, verdict, need_majority, timeout)?;

        let name = format!("{}-shrunk", group.name);
        let charter = Charter { name, global_ranks: group.labels(&ranks), ..self.charter() };
        let shrunk = self.offspring(&ranks, charter, group.id)?;
        match shrunk.queue.convene(patience.interrupt) {
            Ok(()) => Ok(shrunk),
            // Another died meanwhile. Ranks that got through first meet us when they next fail.
            Err(Error::PeerLost { .. }) => shrunk.shrink(need_majority, patience),
            Err(error) => Err(error),
        }
    }
}

fn vote(group: &Membership, timeout: Duration, interrupt: Interrupt<'_>) -> Result<Verdict> {
    if let Some(verdict) = group.desk.papers().verdict.clone() {
        return Ok(verdict);
    }
    let mut ballot = Ballot::new(group.rank_info.rank, group.rank_info.size);
    let mut deadline = Deadline::after(timeout);
    let hear = |ballot: &mut Ballot, notes: Vec<_>| {
        for (peer, note) in notes {
            group.rank_of(peer).inspect(|&rank| ballot.heard(rank, note));
        }
    };
    loop {
        // A rank's notes come before the news of its end, so look in the opposite order.
        let fates: Vec<_> =
            group.others().filter_map(|r| Some((r, group.fate(r, None)?))).collect();
        let heard = std::mem::take(&mut group.desk.papers().notes);
        // A chair asks when it begins, and its time runs from then.
        if !ballot.is_chair() && heard.iter().any(|(_, note)| matches!(note, Note::Ask)) {
            deadline = Deadline::after(timeout);
        }
        hear(&mut ballot, heard);
        fates.into_iter().for_each(|(rank, fate)| ballot.saw_lost(rank, fate.certain));
        let mut notes = ballot.step();

        let courtesy = if ballot.is_chair() { Duration::ZERO } else { COURTESY };
        if deadline.elapsed() >= timeout.saturating_add(courtesy) {
            ballot.time_is_up();
        }
        if let Some(verdict) = ballot.verdict().cloned() {
            // From here on the node answers for this rank.
            let late_notes = group.desk.update(|papers| {
                papers.verdict = Some(verdict);
                std::mem::take(&mut papers.notes)
            });
            hear(&mut ballot, late_notes);
            notes.extend(ballot.step());
        }
        notes.into_iter().for_each(|(rank, note)| group.send(rank, Message::Shrink(note), None));
        if let Some(verdict) = ballot.verdict() {
            return Ok(verdict.clone());
        }
        group.node.check_doom()?;
        group.watch(&ballot.awaited());
        group.desk.find(TICK / 5, |papers| papers.notes.first().map(drop));
        if interrupt() {
            return Err(Error::Interrupted);
        }
    }
}

fn survivors(
    group: &Membership,
    verdict: Verdict,
    need_majority: bool,
    waited: Duration,
) -> Result<Vec<Rank>> {
    let site = Box::new(group.site("shrink", None));
    let labels = |ranks: &[Rank]| {
        ranks.iter().filter_map(|&r| group.global_ranks.get(r).copied()).collect::<Vec<_>>()
    };
    match verdict {
        Verdict::Absent(ranks) => {
            let ranks = labels(&ranks);
            let doing = vec![format!("{} is alive, but has not called shrink", RankList(&ranks))];
            Err(Error::PeerTimeout { site, ranks, waited, doing })
        }
        Verdict::Survivors { ranks, .. } if !ranks.contains(&group.rank_info.rank) => {
            let how = "they could not all reach this rank, and go on without it".into();
            Err(Error::PeerLost { site, ranks: labels(&ranks), how })
        }
        Verdict::Survivors { ranks, unreachable }
            if need_majority && ranks.len() <= unreachable.len() =>
        {
            let how = format!(
                "out of reach but perhaps alive. This side, {}, has no majority, and must not go \
                 on unless you know that the other has stopped (`require_majority=False`)",
                RankList(&labels(&ranks))
            );
            Err(Error::PeerLost { site, ranks: labels(&unreachable), how })
        }
        Verdict::Survivors { ranks, .. } => Ok(ranks),
    }
}
