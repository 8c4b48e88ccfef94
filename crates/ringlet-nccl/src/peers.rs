//! What the engine needs from the CPU side.

use std::time::Duration;

use ringlet_call::{Call, CallMetadata, RankInfo};
use ringlet_work::{CallSite, Deadline, Error, NamedRanks, Rank, Result};

/// How a call on the CPU side ended, once it has. Asking never waits.
pub type Completion = Box<dyn Fn() -> Option<Result<()>> + Send + Sync>;

/// The group's ranks as the CPU side reaches them, on a channel that only this engine uses.
pub trait Peers: Send + Sync {
    /// The group's name.
    fn name(&self) -> &str;
    /// This rank's place in the group.
    fn rank_info(&self) -> RankInfo;
    /// What errors call `ranks` of this group.
    fn named(&self, ranks: &[Rank]) -> NamedRanks;
    /// How long a call may wait for a peer.
    fn timeout(&self) -> Duration;
    /// Starts a call on host memory in the background.
    fn start(&self, call: Call, timeout: Duration) -> Result<Completion>;
    /// Starts to check that every rank made the collective that `call` describes.
    fn compare(&self, call: CallMetadata, timeout: Duration) -> Result<Completion>;
    /// Tells of one of `ranks` that has died. One that left in good order does not count: its
    /// GPU had finished all that it was asked to do.
    fn lost_among(&self, ranks: &[Rank]) -> Option<Error>;
    /// Tells of one of `ranks` that has died or left.
    fn gone_among(&self, ranks: &[Rank]) -> Option<Error>;
    /// Who holds up a call that has waited for `ranks`, in words. It asks them, which takes a moment.
    fn explain(&self, site: CallSite, ranks: &[Rank], waited: Duration) -> Vec<String>;
    /// What broke the group, on whichever rank.
    fn fault(&self) -> Option<Error>;
    /// Breaks the group and tells every member. Returns the first cause.
    fn fail(&self, error: Error) -> Error;
}

impl dyn Peers + '_ {
    /// The other ranks of the communicator with this `partner`.
    pub(crate) fn others(&self, partner: Option<Rank>) -> Vec<Rank> {
        let rank_info = self.rank_info();
        let everyone = || (0..rank_info.size).filter(|&rank| rank != rank_info.rank).collect();
        partner.map_or_else(everyone, |partner| vec![partner])
    }

    /// Where an error is said to have happened, for a call that has no number.
    pub(crate) fn site(&self, call: impl Into<String>) -> CallSite {
        CallSite { group: self.name().to_owned(), call: call.into(), seq: None }
    }

    pub(crate) fn timed_out(
        &self,
        site: CallSite,
        ranks: &[Rank],
        after: Deadline,
        why: &str,
    ) -> Error {
        let waited = after.allowed();
        let doing = [vec![why.to_owned()], self.explain(site.clone(), ranks, waited)].concat();
        Error::PeerTimeout { site: site.into(), ranks: self.named(ranks), waited, doing }
    }

    /// The error for a group that this rank gives up.
    pub(crate) fn aborted(&self, why: &str) -> Error {
        let rank = self.named(&[self.rank_info().rank]);
        Error::Aborted { group: self.name().to_owned(), rank, why: why.to_owned() }
    }
}

/// `error`, as having happened in the user's call and not in the engine's own traffic.
pub(crate) fn at_site(place: CallSite, mut error: Error) -> Error {
    if let Error::Mismatch { site, .. }
    | Error::PeerLost { site, .. }
    | Error::PeerTimeout { site, .. } = &mut error
    {
        **site = place;
    }
    error
}
