//! Makes a group of the ranks that are left, once the control plane has agreed on them.

use std::time::{Duration, Instant};

use ringlet_work::{Deadline, Error, Rank, Result};

use super::{Group, GroupConfig, WaitOptions};
use crate::control::Decision;
use crate::membership::Membership;

impl Group {
    /// Agrees with the other survivors on who they are, and returns a group of them,
    /// in the old order. With `need_majority`, they must outnumber the ranks that are out of reach
    /// but may be alive.
    pub fn shrink(&self, need_majority: bool, options: WaitOptions<'_>) -> Result<Self> {
        let group = &*self.membership;
        group.check_open()?;
        let timeout = options.timeout.unwrap_or_else(|| self.timeout());
        group.node.with(|protocol| protocol.start_shrink(group.id));
        let (began, deadline) = (Instant::now(), Deadline::after(timeout));
        let decision = group.wait(options.interrupt, |protocol| {
            protocol.check_open(group.id, &group.group_state)?;
            // The protocol runs on real time, so the timeout grows by what this process slept through.
            let stopped = began.elapsed().saturating_sub(deadline.elapsed());
            Ok(protocol.poll_shrink(group.id, timeout.saturating_add(stopped)))
        })?;
        let ranks = survivors(group, decision, need_majority, timeout)?;

        let name = format!("{}-shrunk", group.name);
        let global_ranks =
            ranks.iter().filter_map(|&r| group.global_ranks.get(r).copied()).collect();
        let config = GroupConfig { name, global_ranks, ..self.config() };
        let shrunk = self.new_subgroup(&ranks, config, group.id)?;
        match shrunk.queue.init_barrier(options.interrupt) {
            Ok(()) => Ok(shrunk),
            // Another died meanwhile. Ranks that got through first meet us when they next fail.
            Err(Error::PeerLost { .. }) => shrunk.shrink(need_majority, options),
            Err(error) => Err(error),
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
    let named = |ranks: &[Rank]| {
        group.named(&Vec::from_iter(ranks.iter().copied().filter(|&r| r < group.rank_info.size)))
    };
    match decision {
        Decision::Absent(ranks) => {
            let ranks = named(&ranks);
            let doing = vec![format!("{} is alive, but has not called shrink", ranks.numbers())];
            Err(Error::PeerTimeout { site, ranks, waited, doing })
        }
        Decision::Survivors { ranks, .. } if !ranks.contains(&group.rank_info.rank) => {
            let how = "they could not all reach this rank, and go on without it".into();
            Err(Error::PeerLost { site, ranks: named(&ranks), how })
        }
        Decision::Survivors { ranks, unreachable }
            if need_majority && ranks.len() <= unreachable.len() =>
        {
            let how = format!(
                "out of reach but perhaps alive. This side, {}, has no majority, and must not go \
                 on unless you know that the other has stopped (`require_majority=False`)",
                named(&ranks)
            );
            Err(Error::PeerLost { site, ranks: named(&unreachable), how })
        }
        Decision::Survivors { ranks, .. } => Ok(ranks),
    }
}
