//! Makes a group of the ranks that are left, once the control plane has agreed on them.
//!
//! Safe: until a group has passed its barrier, some of its ranks may have accepted another
//! decision. So survivors that must agree again still count all who were out of reach before.

use std::time::{Duration, Instant};

use ringlet_work::{Deadline, Error, NamedRanks, Rank, Result};

use super::{Group, GroupConfig, WaitOptions};
use crate::control::Decision;
use crate::membership::Membership;

/// How long, beyond two timeouts, late ranks may go on being excluded one after another.
const EXCLUDING_TIME: Duration = Duration::from_secs(30);

/// Who may stay in a shrunk group, and when it may go on.
#[derive(Clone, Debug, Default)]
pub struct ShrinkOptions {
    /// Whether the survivors must outnumber the ranks that are left out but may be alive.
    pub need_majority: bool,
    /// Global ranks that are not waited for.
    pub exclude: Vec<Rank>,
    /// Whether a rank that does not come in time is excluded too, where it would be an error.
    pub exclude_late: bool,
}

/// One call of [`Group::shrink`], which may take several agreements.
struct Shrinking<'a> {
    origin: &'a Membership,
    options: ShrinkOptions,
    wait: WaitOptions<'a>,
    timeout: Duration,
    excludes_until: Deadline,
    /// The global ranks that were left out so far, and may be alive.
    unreachable: Vec<Rank>,
}

impl Group {
    /// Agrees with the other survivors on who they are, and returns a group of them,
    /// in the old order.
    pub fn shrink(&self, options: ShrinkOptions, wait: WaitOptions<'_>) -> Result<Self> {
        let origin = &*self.membership;
        origin.check_open()?;
        self.exclude(&options.exclude)?;
        let timeout = wait.timeout.unwrap_or_else(|| self.timeout());
        let excludes_until =
            Deadline::after(timeout.saturating_add(self.timeout()).saturating_add(EXCLUDING_TIME));
        Shrinking { origin, options, wait, timeout, excludes_until, unreachable: Vec::new() }
            .shrink(self)
    }

    /// Breaks the group, so that the `excluded` find an error when they wake.
    fn exclude(&self, excluded: &[Rank]) -> Result<()> {
        let group = &*self.membership;
        if let Some(stranger) = excluded.iter().find(|it| !group.global_ranks.contains(it)) {
            return Err(Error::Value(format!(
                "shrink: `exclude` has {stranger}, which is not in group {:?}; pass global ranks, \
                 as an error's `ranks` are",
                group.name
            )));
        }
        let (ranks, me) = (group.ranks_of(excluded), group.rank_info.rank);
        if ranks.contains(&me) {
            return Err(lost(group, &[me], "this rank is excluded, and cannot go on".into()));
        }
        if !ranks.is_empty() {
            group.fail(lost(group, &ranks, format!("{} has excluded it", group.named(&[me]))));
        }
        Ok(())
    }
}

impl Shrinking<'_> {
    fn shrink(mut self, old: &Group) -> Result<Group> {
        let group = &*old.membership;
        let excluded = group.ranks_of(&self.options.exclude);
        match self.agree(group, &excluded)? {
            Decision::Absent(absent) => {
                let is_excluded = |rank: &Rank| self.excludes_late() || excluded.contains(rank);
                if absent.contains(&group.rank_info.rank) || !absent.iter().all(is_excluded) {
                    return Err(self.timed_out(group, &absent));
                }
                // A group agrees only once, so the others agree in a group of their own.
                let rest =
                    Vec::from_iter((0..group.rank_info.size).filter(|r| !absent.contains(r)));
                self.unreachable.extend(group.labels_of(&absent));
                self.shrink(&subgroup(old, &rest)?)
            }
            Decision::Survivors { ranks, .. } if !ranks.contains(&group.rank_info.rank) => {
                let how = "they have excluded this rank or could not all reach it, and go on \
                           without it";
                Err(lost(group, &ranks, how.into()))
            }
            Decision::Survivors { ranks, unreachable } => {
                self.unreachable.extend(group.labels_of(&unreachable));
                self.go_on(old, &ranks)
            }
        }
    }

    fn agree(&self, group: &Membership, excluded: &[Rank]) -> Result<Decision> {
        group.node.with(|protocol| protocol.start_shrink(group.id, excluded));
        let (began, deadline) = (Instant::now(), Deadline::after(self.timeout));
        group.wait(self.wait.interrupt, |protocol| {
            protocol.check_open(group.id, &group.group_state)?;
            // The protocol runs on real time, so the timeout grows by what this process slept through.
            let stopped = began.elapsed().saturating_sub(deadline.elapsed());
            Ok(protocol.poll_shrink(group.id, self.timeout.saturating_add(stopped)))
        })
    }

    fn go_on(self, old: &Group, ranks: &[Rank]) -> Result<Group> {
        let (survivors, others) = (ranks.len(), self.unreachable.len());
        let is_tie = survivors == others && self.origin.is_on_one_host();
        let no_majority = || self.no_majority(&old.membership, ranks);
        if self.options.need_majority && survivors <= others && !is_tie {
            return Err(no_majority());
        }
        let shrunk = subgroup(old, ranks)?;
        let breaks_tie = self.options.need_majority && is_tie && shrunk.rank_info().rank == 0;
        if breaks_tie && !self.origin.wins_tie() {
            return Err(shrunk.fail(no_majority()));
        }
        match shrunk.queue.init_barrier(self.wait.interrupt) {
            Ok(()) => Ok(shrunk),
            // Another died meanwhile. Ranks that got through first meet us when they next fail.
            Err(Error::PeerLost { .. }) => self.shrink(&shrunk),
            Err(Error::PeerTimeout { .. }) if self.excludes_late() => self.shrink(&shrunk),
            Err(error) => Err(error),
        }
    }

    fn excludes_late(&self) -> bool {
        self.options.exclude_late && !self.excludes_until.expired()
    }

    fn timed_out(&self, group: &Membership, absent: &[Rank]) -> Error {
        let (site, ranks) = (group.site("shrink", None).into(), named(group, absent));
        let doing = vec![format!(
            "{} is alive, but has not called shrink; `exclude=` goes on without it",
            ranks.numbers()
        )];
        Error::PeerTimeout { site, ranks, waited: self.timeout, doing }
    }

    fn no_majority(&self, group: &Membership, survivors: &[Rank]) -> Error {
        let how = format!(
            "out of reach but perhaps alive, or excluded. This side, {}, has no majority, and must \
             not go on unless you know that the other has stopped (`require_majority=False`)",
            named(group, survivors)
        );
        lost(self.origin, &self.origin.ranks_of(&self.unreachable), how)
    }
}

fn subgroup(old: &Group, ranks: &[Rank]) -> Result<Group> {
    let group = &*old.membership;
    let (name, global_ranks) = (format!("{}-shrunk", group.name), group.labels_of(ranks));
    old.new_subgroup(ranks, GroupConfig { name, global_ranks, ..old.config() }, "shrink")
}

fn lost(group: &Membership, ranks: &[Rank], how: String) -> Error {
    Error::PeerLost { site: group.site("shrink", None).into(), ranks: named(group, ranks), how }
}

/// A peer may have sent any numbers.
fn named(group: &Membership, ranks: &[Rank]) -> NamedRanks {
    group.named(&Vec::from_iter(ranks.iter().copied().filter(|&r| r < group.rank_info.size)))
}
