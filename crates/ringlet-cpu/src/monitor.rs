//! Ends a wait that would otherwise hang: on a fault, a signal, a lost peer or the timeout.
//!
//! A call that never blocks pays nothing for this, not even a look at the clock.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringlet_work::{CallSite, Error, Interrupt, Monitor, NamedRanks, Rank, Result, TICK, clock};

use crate::control::Stall;
use crate::membership::{FailureDetector, Membership};

/// A shorter wait is not worth a connection to the peer, nor a line in anyone's report.
const NOTICE_AFTER: Duration = Duration::from_millis(20);
/// A shorter wait makes no straggler.
const COUNTED_AFTER: Duration = Duration::from_micros(500);
/// How long a call that another rank has finished may go without progress in a broken group.
const LAST_CHANCE: Duration = Duration::from_millis(300);

pub(crate) fn warn_of_wait(
    site: &CallSite,
    ranks: &NamedRanks,
    waited: Duration,
    doing: &[String],
) {
    let seconds = waited.as_secs_f64();
    let doing: String = doing.iter().map(|line| format!("\n  {line}")).collect();
    log::warn!("{site} has waited {seconds:.0}s for {ranks}, and goes on waiting{doing}");
}

/// The [`Monitor`] of one call.
pub(crate) struct CallMonitor<'a> {
    group: &'a Membership,
    call: &'a str,
    /// Absent for a message.
    seq: Option<u64>,
    /// The group's, if absent.
    timeout: Option<Duration>,
    interrupt: Interrupt<'a>,
    /// When the interrupt was last asked, which may take the GIL.
    last_tick: Option<Duration>,
    warned: bool,
    wait: Option<Box<BlockedWait>>,
}

/// A stretch of time without progress. Its moments are readings of the [`clock`].
struct BlockedWait {
    since: Duration,
    accounted: Duration,
    ranks: Vec<Rank>,
    detector: FailureDetector,
    on_record: bool,
    fault_seen: Option<Duration>,
}

impl<'a> CallMonitor<'a> {
    pub(crate) fn new(
        group: &'a Membership,
        call: &'a str,
        seq: Option<u64>,
        timeout: Option<Duration>,
        interrupt: Interrupt<'a>,
    ) -> Self {
        Self { group, call, seq, timeout, interrupt, last_tick: None, warned: false, wait: None }
    }

    pub(crate) fn site(&self) -> CallSite {
        self.group.site(self.call, self.seq)
    }

    /// The error for a wait of `waited` that is held up by `ranks`, or by those that they wait for.
    pub(crate) fn timed_out(&self, ranks: &[Rank], waited: Duration) -> Error {
        match self.verdict(ranks, waited) {
            Ok((ranks, doing)) => {
                Error::PeerTimeout { site: self.site().into(), ranks, waited, doing }
            }
            Err(error) => error,
        }
    }

    fn verdict(&self, awaited: &[Rank], waited: Duration) -> Result<(NamedRanks, Vec<String>)> {
        let stall = self.group.stall(self.site(), self.seq, awaited, waited);
        self.group.explain(&stall, false, self.interrupt)
    }

    fn warn(&self, ranks: &[Rank], waited: Duration) -> Result<()> {
        let (ranks, doing) = self.verdict(ranks, waited)?;
        warn_of_wait(&self.site(), &ranks, waited, &doing);
        Ok(())
    }

    fn check_wait(&mut self, wait: &mut BlockedWait, now: Duration) -> Result<Duration> {
        let since = |earlier: Duration| now.saturating_sub(earlier);
        if let Some(fault) = self.group.group_state.fault() {
            let may_finish = self.seq.is_some_and(|seq| seq <= fault.finished);
            if !may_finish || since(*wait.fault_seen.get_or_insert(now)) >= LAST_CHANCE {
                return Err(fault.error.clone());
            }
        }
        if since(*self.last_tick.get_or_insert(now)) >= TICK {
            self.last_tick = Some(now);
            if (self.interrupt)() {
                return Err(Error::Interrupted);
            }
        }
        let waited = since(wait.since);
        if waited >= NOTICE_AFTER {
            self.set_stall(
                wait,
                Some(self.group.stall(self.site(), self.seq, &wait.ranks, waited)),
            );
            // A receive from any rank has no single peer to lose; the progress thread sees to it.
            if self.seq.is_some() {
                wait.detector.check(self.group, &wait.ranks, self.call, self.seq)?;
            }
        }
        let timeout = self.timeout.unwrap_or_else(|| self.group.timeout());
        if waited >= timeout && !wait.ranks.is_empty() {
            return Err(self.timed_out(&wait.ranks, timeout));
        }
        if waited >= self.group.settings.warn_after && !wait.ranks.is_empty() && !self.warned {
            self.warned = true;
            // A fault that ends the survey is met again at the next report.
            if self.warn(&wait.ranks, waited) == Err(Error::Interrupted) {
                return Err(Error::Interrupted);
            }
        }
        let max_sleep = if waited < NOTICE_AFTER { NOTICE_AFTER } else { TICK };
        Ok(max_sleep.min(timeout.saturating_sub(waited)))
    }

    /// A wait is boxed, so its address lasts and can name it.
    fn set_stall(&self, wait: &mut BlockedWait, stall: Option<Stall>) {
        let key = std::ptr::from_ref(wait).addr();
        wait.on_record = stall.is_some();
        self.group.node.with(|protocol| protocol.set_stall(self.group.id, key, stall));
    }

    /// Adds the time since the last report to the ranks that were awaited.
    fn account(&self, wait: &mut BlockedWait, now: Duration) {
        let micros =
            now.saturating_sub(std::mem::replace(&mut wait.accounted, now)).as_micros() as u64;
        for &rank in &wait.ranks {
            self.group.waited_micros[rank].fetch_add(micros, Relaxed);
        }
    }
}

impl Monitor for CallMonitor<'_> {
    fn blocked(&mut self, peers: &[Rank]) -> Result<Duration> {
        let now = clock::now();
        let mut wait = self.wait.take().unwrap_or_else(|| {
            let (ranks, detector, on_record, fault_seen) = Default::default();
            Box::new(BlockedWait {
                since: now,
                accounted: now,
                ranks,
                detector,
                on_record,
                fault_seen,
            })
        });
        self.account(&mut wait, now);
        peers.clone_into(&mut wait.ranks);
        let decision = self.check_wait(&mut wait, now);
        self.wait = Some(wait);
        decision
    }

    fn disconnected(&mut self, peer: Rank, how: &str) -> Error {
        let ranks = self.group.named(&[peer]);
        Error::PeerLost { site: self.site().into(), ranks, how: how.into() }
    }

    fn resumed(&mut self) {
        if let Some(mut wait) = self.wait.take() {
            let now = clock::now();
            self.account(&mut wait, now);
            let waited = now.saturating_sub(wait.since);
            if waited >= COUNTED_AFTER {
                let (id, is_message) = (self.group.id, self.seq.is_none());
                self.group.node.with(|it| it.note_wait(id, &wait.ranks, waited, is_message));
            }
            if self.seq.is_some() {
                self.group.resumptions.fetch_add(1, Relaxed);
            }
            if wait.on_record {
                self.set_stall(&mut wait, None);
            }
        }
    }
}

impl Drop for CallMonitor<'_> {
    fn drop(&mut self) {
        self.resumed();
    }
}
