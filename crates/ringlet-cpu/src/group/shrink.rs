//! Makes a group of the ranks that are left, by running a [`Agreement`] over the node's links.

use std::time::Duration;

use ringlet_work::{Deadline, Error, Interrupt, Rank, RankList, Result, TICK};

use super::{Group, GroupConfig, WaitOptions};
use crate::agree::{AgreeMessage, Agreement, Decision};
use crate::control::Message;
use crate::membership::Membership;

/// How much longer than its leader a rank waits, so that it is the leader who names the absent.
const FOLLOWER_GRACE: Duration = Duration::from_secs(2);

impl Group {
    /// Agrees with the other survivors on who they are, and returns a group of them,
    /// in the old order. With `need_majority`, they must outnumber the ranks that are out of reach
    /// but may be alive.
    pub fn shrink(&self, need_majority: bool, options: WaitOptions<'_>) -> Result<Self> {
        self.check_open()?;
        let group = &*self.membership;
        let timeout = options.timeout.unwrap_or_else(|| self.timeout());
        let decision = agree(group, timeout, options.interrupt)?;
        let ranks = survivors(group, decision, need_majority, timeout)?;

        let name = format!("{}-shrunk", group.name);
        let config = GroupConfig { name, global_ranks: group.to_global(&ranks), ..self.config() };
        let shrunk = self.new_subgroup(&ranks, config, group.id)?;
        match shrunk.queue.init_barrier(options.interrupt) {
            Ok(()) => Ok(shrunk),
            // Another died meanwhile. Ranks that got through first meet us when they next fail.
            Err(Error::PeerLost { .. }) => shrunk.shrink(need_majority, options),
            Err(error) => Err(error),
        }
    }
}

fn agree(group: &Membership, timeout: Duration, interrupt: Interrupt<'_>) -> Result<Decision> {
    if let Some(decision) = group.group_state.data().decision.clone() {
        return Ok(decision);
    }
    let mut agreement = Agreement::new(group.rank_info.rank, group.rank_info.size);
    let mut deadline = Deadline::after(timeout);
    let hear = |agreement: &mut Agreement, agree_messages: Vec<_>| {
        for (peer, message) in agree_messages {
            group.rank_of(peer).inspect(|&rank| agreement.heard(rank, message));
        }
    };
    loop {
        // A rank's messages come before the news of its end, so look in the opposite order.
        let losses: Vec<_> =
            group.others().filter_map(|r| Some((r, group.loss(r, None)?))).collect();
        let heard = std::mem::take(&mut group.group_state.data().agree_messages);
        // A leader asks when it begins, and its time runs from then.
        if !agreement.is_leader()
            && heard.iter().any(|(_, message)| matches!(message, AgreeMessage::Ask))
        {
            deadline = Deadline::after(timeout);
        }
        hear(&mut agreement, heard);
        losses.into_iter().for_each(|(rank, loss)| agreement.saw_lost(rank, loss.certain));
        let mut agree_messages = agreement.step();

        let grace = if agreement.is_leader() { Duration::ZERO } else { FOLLOWER_GRACE };
        if deadline.elapsed() >= timeout.saturating_add(grace) {
            agreement.time_is_up();
        }
        if let Some(decision) = agreement.decision().cloned() {
            // From here on the node answers for this rank.
            let late = group.group_state.update(|data| {
                data.decision = Some(decision);
                std::mem::take(&mut data.agree_messages)
            });
            hear(&mut agreement, late);
            agree_messages.extend(agreement.step());
        }
        agree_messages
            .into_iter()
            .for_each(|(rank, message)| group.send(rank, Message::Shrink(message), None));
        if let Some(decision) = agreement.decision() {
            return Ok(decision.clone());
        }
        group.node.check_aborted()?;
        group.subscribe(&agreement.awaited());
        group.group_state.find(TICK / 5, |data| data.agree_messages.first().map(drop));
        if interrupt() {
            return Err(Error::Interrupted);
        }
    }
}

fn survivors(
    group: &Membership,
    decision: Decision,
    need_majority: bool,
    waited: Duration,
) -> Result<Vec<Rank>> {
    let site = Box::new(group.site("shrink", None));
    let to_global = |ranks: &[Rank]| {
        ranks.iter().filter_map(|&r| group.global_ranks.get(r).copied()).collect::<Vec<_>>()
    };
    match decision {
        Decision::Absent(ranks) => {
            let ranks = to_global(&ranks);
            let doing = vec![format!("{} is alive, but has not called shrink", RankList(&ranks))];
            Err(Error::PeerTimeout { site, ranks, waited, doing })
        }
        Decision::Survivors { ranks, .. } if !ranks.contains(&group.rank_info.rank) => {
            let how = "they could not all reach this rank, and go on without it".into();
            Err(Error::PeerLost { site, ranks: to_global(&ranks), how })
        }
        Decision::Survivors { ranks, unreachable }
            if need_majority && ranks.len() <= unreachable.len() =>
        {
            let how = format!(
                "out of reach but perhaps alive. This side, {}, has no majority, and must not go \
                 on unless you know that the other has stopped (`require_majority=False`)",
                RankList(&to_global(&ranks))
            );
            Err(Error::PeerLost { site, ranks: to_global(&unreachable), how })
        }
        Decision::Survivors { ranks, .. } => Ok(ranks),
    }
}
