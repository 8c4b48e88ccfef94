//! The verdict for a wait of this rank's own. In a large job one survey serves all who wait.

use std::time::{Duration, Instant};

use ringlet_work::{Result, TICK};

use super::Node;
use super::survey::{Check, WITH_STACK};
use crate::control::protocol::Peer;
use crate::control::protocol::report::{Finding, HeldUp, PeerSet, Question, Wait};
use crate::control::status::LONG_WAIT;

/// In a larger job, not every rank that waits makes a survey of its own.
const SMALL_JOB: usize = 16;
/// How many ranks ask one for its findings, and for how long it gives the same.
const ASKERS: usize = 16;
const FRESH_TIME: Duration = Duration::from_secs(1);

impl Node {
    /// Who is at fault for `own`, a wait of this rank's, and the verdict in words.
    pub(crate) fn explain(
        &self,
        own: &Wait,
        check: Check<'_>,
    ) -> Result<Option<(PeerSet, Vec<String>)>> {
        // With two such waits, it takes a survey of its own to tell which is which.
        let pick = |findings: &[Finding]| {
            let all = findings.iter().flat_map(|it| it.held_up.iter().map(move |held| (it, held)));
            let is_own = |it: &HeldUp| {
                (it.group, it.seq) == (own.group, own.seq) && it.waiters.contains(self.me)
            };
            match Vec::from_iter(all.filter(|(_, held)| is_own(held)))[..] {
                [(finding, held)] => Some((held.at_fault.clone(), finding.lines.clone())),
                _ => None,
            }
        };
        let is_large = self.directory.entries.len() > SMALL_JOB && !self.is_thread();
        if is_large
            && own.waited >= LONG_WAIT + FRESH_TIME
            && let Some(found) = pick(&self.shared_findings(check)?)
        {
            return Ok(Some(found));
        }
        // A program that polls with a short timeout must not disturb the whole job each time.
        let picture = match (own.waited >= LONG_WAIT, own.seq) {
            (true, _) => self.survey(WITH_STACK, None, check),
            (false, Some(_)) => self.survey(Question::default(), Some(&own.members), check),
            (false, None) => self.survey(Question::default(), Some(&own.awaited), check),
        };
        Ok(pick(&picture?.findings(LONG_WAIT.min(own.waited / 4), Some((self.me, own)))))
    }

    /// From the nearest rank above this one that answers, or else from a survey.
    pub(super) fn shared_findings(&self, check: Check<'_>) -> Result<Vec<Finding>> {
        let mut kept = loop {
            match self.surveys.findings.try_lock_for(TICK) {
                Some(kept) => break kept,
                None => check()?,
            }
        };
        if let Some((_, findings)) = kept.as_ref().filter(|(at, _)| at.elapsed() < FRESH_TIME) {
            return Ok(findings.clone());
        }
        let parent = |&peer: &Peer| peer.checked_sub(1).map(|below| below / ASKERS);
        let mut findings = None;
        for above in std::iter::successors(parent(&self.me), parent) {
            findings = findings.or_else(|| self.ask_for_findings(above, check).ok());
            check()?;
        }
        let findings = match findings {
            Some(findings) => findings,
            None => self.survey(WITH_STACK, None, check)?.findings(LONG_WAIT, None),
        };
        Ok(kept.insert((Instant::now(), findings)).1.clone())
    }
}
