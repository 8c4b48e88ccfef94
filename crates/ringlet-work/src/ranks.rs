//! How messages name ranks, so that the reader knows where to look.

use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Serialize};

use crate::Rank;

/// Where a rank runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// The host's name, as the process sees it.
    pub host: String,
    /// Its id, in its own pid namespace.
    pub pid: u32,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pid {} on {}", self.pid, self.host)
    }
}

/// Global ranks in order, which print as `rank 3 (pid 70 on a)` or
/// `ranks 0, 4-9 (pid 70 on a, pid 12 on b, pid 13 on b, pid 14 on b, ...)`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedRanks {
    ranks: Box<[Rank]>,
    /// Those of the first few, in words.
    processes: Box<str>,
}

/// Gives the names of some ranks of one group.
pub type Namer<'a> = &'a dyn Fn(&[Rank]) -> NamedRanks;

impl NamedRanks {
    /// Each member is a global rank and its process.
    pub fn new<'a>(members: impl IntoIterator<Item = (Rank, &'a Process)>) -> Self {
        const MOST: usize = 4;
        let mut members = Vec::from_iter(members);
        members.sort_unstable_by_key(|&(rank, _)| rank);
        members.dedup();
        let shown = members.iter().take(MOST).map(|(_, process)| process.to_string());
        let shown = Vec::from_iter(shown.chain((members.len() > MOST).then(|| "...".into())));
        let ranks = members.iter().map(|&(rank, _)| rank).collect();
        Self { ranks, processes: shown.join(", ").into() }
    }

    /// Ranks that have never been heard from, so that nobody knows where they are.
    pub fn unmet(ranks: impl IntoIterator<Item = Rank>) -> Self {
        Self { ranks: ranks.into_iter().collect(), ..Self::default() }
    }

    /// Without the processes, for a message that has given them already.
    #[must_use]
    pub fn numbers(&self) -> Self {
        Self::unmet(self.iter().copied())
    }
}

impl Deref for NamedRanks {
    type Target = [Rank];

    fn deref(&self) -> &[Rank] {
        &self.ranks
    }
}

impl fmt::Display for NamedRanks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST: usize = 16;
        if self.is_empty() {
            return f.write_str("no rank");
        }
        let mut runs = self.chunk_by(|a, b| a.checked_add(1) == Some(*b));
        let shown = Vec::from_iter(runs.by_ref().take(MOST).map(|run| match run {
            [first, _, .., last] => format!("{first}-{last}"),
            _ => run.iter().map(Rank::to_string).collect::<Vec<_>>().join(", "),
        }));
        write!(f, "{} {}", if self.len() == 1 { "rank" } else { "ranks" }, shown.join(", "))?;
        if let more @ 1.. = runs.map(<[_]>::len).sum::<usize>() {
            write!(f, " and {more} more")?;
        }
        if self.processes.is_empty() { Ok(()) } else { write!(f, " ({})", self.processes) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(ranks: impl IntoIterator<Item = Rank>) -> String {
        let process = |rank| Process { host: format!("n{}", rank / 8), pid: 100 + rank as u32 };
        let processes = Vec::from_iter((0..1000).map(process));
        NamedRanks::new(ranks.into_iter().map(|rank| (rank, &processes[rank]))).to_string()
    }

    #[test]
    fn ranks_come_in_order_with_their_processes() {
        assert_eq!(name([3]), "rank 3 (pid 103 on n0)");
        assert_eq!(name([9, 1, 9]), "ranks 1, 9 (pid 101 on n0, pid 109 on n1)");
        assert_eq!(NamedRanks::unmet([0, 1, 4, 5, 6, 9]).to_string(), "ranks 0, 1, 4-6, 9");
    }

    #[test]
    fn a_thousand_ranks_take_one_line() {
        let processes = "(pid 101 on n0, pid 102 on n0, pid 103 on n0, pid 104 on n0, ...)";
        assert_eq!(name(1..1000), format!("ranks 1-999 {processes}"));
        let every_other = name((0..1000).step_by(2));
        assert!(every_other.contains("28, 30 and 484 more (") && every_other.len() < 160);
    }
}
