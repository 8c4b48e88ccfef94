//! Rounds of all-gather through a key-value store, which may hold the keys of earlier attempts.
//! It is polled, and owns no clock, socket or randomness.
//!
//! Steps: rank 0 posts its token in the store. Every rank takes a number under that token and
//!   posts its entry there. Rank 0 checks the entries and posts them all as the table.
//! Cost: each rank writes once and reads the table once; rank 0 reads the entries in one batch.
//!   While it waits, a rank polls one key.
//! Safe: a rank accepts only a table that holds its own random token, and posts again whenever
//!   rank 0's changes, so it never acts on what a dead incarnation left behind.

use std::collections::HashSet;
use std::mem::take;

use ringlet_work::{CallSite, Error, Rank, RankList, Result};

use super::JoinRequest;
use super::directory::{Key, Token};
use super::store_keys::{Announcement, PeerInfo, StoreKeys, counter_key};

/// The job's key, which only the first round gives, and what every rank said.
type Table = (Key, Vec<PeerInfo>);

/// Makes this rank's content, given the token of rank 0.
type Content<'a> = &'a dyn Fn(Token) -> Result<Vec<u8>>;

pub(super) struct Rendezvous<'a> {
    request: &'a JoinRequest<'a>,
    store: StoreKeys<'a>,
    /// Whether a rank with this token is alive on this host.
    is_alive: &'a dyn Fn(Token) -> bool,
    pub(super) me: PeerInfo,
    key: Key,
    /// The rank 0 that this rank has joined.
    pub(super) leader: Option<Token>,
    round: u8,
    /// Where a follower's entry for this round is.
    posted: Option<String>,
    /// The entries that the leader has so far, in order of rank.
    infos: Vec<PeerInfo>,
    pub(super) has_announced_failure: bool,
}

impl<'a> Rendezvous<'a> {
    /// `token` and `key` must be fresh and random. Rank 0's key becomes the job's.
    pub(super) fn new(
        request: &'a JoinRequest<'a>,
        token: Token,
        process: String,
        key: Key,
        is_alive: &'a dyn Fn(Token) -> bool,
    ) -> Self {
        let (rank, size) = (request.rank, request.global_ranks.len());
        let me = PeerInfo { rank, size, token, process, content: Vec::new() };
        let (leader, round, posted, infos, has_announced_failure) = Default::default();
        let store = StoreKeys(request.store);
        Self {
            request,
            store,
            is_alive,
            me,
            key,
            leader,
            round,
            posted,
            infos,
            has_announced_failure,
        }
    }

    /// Takes a step. Once it has given a round's table, the next step begins the next round.
    pub(super) fn poll(&mut self, content: Content<'_>, time_is_up: bool) -> Result<Option<Table>> {
        let step = if self.me.rank == 0 { self.lead(content) } else { self.follow(content) };
        let step = match step {
            Ok(None) if time_is_up => Err(self.give_up()),
            step => step,
        };
        if let (Err(error), 0) = (&step, self.me.rank) {
            let failed = Announcement::Failed { leader: self.me.token, error: error.clone() };
            self.has_announced_failure = self.store.announce(&failed).is_ok();
        }
        self.round += u8::from(matches!(step, Ok(Some(_))));
        step
    }

    fn lead(&mut self, content: Content<'_>) -> Result<Option<Table>> {
        let (me, round) = (self.me.token, self.round);
        if self.leader.replace(me).is_none() {
            self.store.announce(&Announcement::Open { leader: me })?;
        }
        if self.infos.is_empty() {
            self.me.content = content(me)?;
            self.infos.push(self.me.clone());
        }
        self.infos.extend(self.read_infos(me, self.infos.len() - 1)?);
        self.infos.sort_by_key(|info| info.rank);
        self.check(&self.infos)?;
        if self.infos.len() == self.me.size {
            let (key, infos) = (take(&mut self.key), take(&mut self.infos));
            self.store.announce(&Announcement::Table { round, key, infos: infos.clone() })?;
            self.store.0.delete(&counter_key((me, round)));
            return Ok(Some((key, infos)));
        }
        if round == 0
            && let Some(Announcement::Open { leader }) = self.store.announcement()?
            && leader != me
        {
            // Another process is rank 0 too. Our entry tells it so.
            self.store.post((leader, round), &self.me)?;
            return Err(self.duplicate(0, &self.me.process, "another"));
        }
        Ok(None)
    }

    fn follow(&mut self, content: Content<'_>) -> Result<Option<Table>> {
        match self.store.announcement()? {
            Some(Announcement::Open { leader })
                if self.round == 0 && Some(leader) != self.leader =>
            {
                self.leader = Some(leader);
                self.withdraw();
            }
            Some(Announcement::Table { round, key, infos }) => {
                if infos.get(self.me.rank).is_none_or(|info| info.token != self.me.token) {
                    self.check_not_replaced(&infos)?;
                } else if round == self.round {
                    self.withdraw();
                    return Ok(Some((key, infos)));
                }
            }
            Some(Announcement::Failed { leader, error }) if Some(leader) == self.leader => {
                return Err(error);
            }
            _ => {}
        }
        if let (Some(leader), None) = (self.leader, &self.posted) {
            self.me.content = content(leader)?;
            self.posted = Some(self.store.post((leader, self.round), &self.me)?);
        }
        Ok(None)
    }

    fn withdraw(&mut self) {
        self.posted.take().inspect(|key| self.store.0.delete(key));
    }

    fn read_infos(&self, leader: Token, known: usize) -> Result<Vec<PeerInfo>> {
        // Leaves room for duplicates, and bounds what a damaged counter can ask for.
        self.store.infos((leader, self.round), known, 2 * self.me.size)
    }

    /// `infos` is sorted by rank.
    fn check(&self, infos: &[PeerInfo]) -> Result<()> {
        if let Some(other) = infos.iter().find(|info| info.size != self.me.size) {
            let says = |PeerInfo { rank, process, size, .. }: &PeerInfo| {
                format!("rank {} ({process}) has world size {size}", self.label(*rank))
            };
            return Err(self.mismatch(other.rank, vec![says(&self.me), says(other)]));
        }
        match infos.windows(2).find(|pair| pair[0].rank == pair[1].rank) {
            Some([a, b]) => Err(self.duplicate(a.rank, &a.process, &b.process)),
            _ => Ok(()),
        }
    }

    /// A table without this rank is stale, unless it is of a live group that this process was
    /// never in.
    fn check_not_replaced(&self, infos: &[PeerInfo]) -> Result<()> {
        let PeerInfo { rank, size, ref process, .. } = self.me;
        let was_member = infos.iter().any(|info| info.process == *process);
        match infos.get(rank).or(infos.first()) {
            Some(other) if was_member || !(self.is_alive)(other.token) => Ok(()),
            Some(other) if other.size == size => Err(self.duplicate(rank, &other.process, process)),
            Some(PeerInfo { size: formed, .. }) => {
                let says = format!("rank {} has world size {size}", self.label(rank));
                Err(self
                    .mismatch(rank, vec![format!("{says}, but the group formed with {formed}")]))
            }
            None => Ok(()),
        }
    }

    fn give_up(&self) -> Error {
        let posted = self.leader.and_then(|leader| self.read_infos(leader, 0).ok());
        let infos = self.infos.iter().chain(posted.iter().flatten().filter(|_| self.me.rank > 0));
        let came: HashSet<_> = infos.map(|info| info.rank).chain([0]).collect();
        // Where all the others came, or nobody could, it is rank 0 that is missing.
        if self.me.rank > 0 && (came.len() == 1 || came.len() >= self.me.size) {
            let doing = "has not opened this group, or has formed it with another process in \
                         this rank's place";
            return self.timed_out(vec![self.label(0)], doing);
        }
        let absent = (0..self.me.size).filter(|rank| !came.contains(rank));
        let doing = format!("never joined; {} of {} ranks did", came.len(), self.me.size);
        self.timed_out(absent.map(|rank| self.label(rank)).collect(), &doing)
    }

    fn timed_out(&self, ranks: Vec<Rank>, doing: &str) -> Error {
        let doing = vec![format!("{} {doing}", RankList(&ranks))];
        Error::PeerTimeout { site: self.site(), ranks, waited: self.request.timeout, doing }
    }

    fn duplicate(&self, rank: Rank, one: &str, other: &str) -> Error {
        let says = format!("two processes are rank {}: {one} and {other}", self.label(rank));
        self.mismatch(rank, vec![says])
    }

    fn mismatch(&self, rank: Rank, calls: Vec<String>) -> Error {
        Error::Mismatch { site: self.site(), ranks: vec![self.label(rank)], calls }
    }

    fn label(&self, rank: Rank) -> Rank {
        self.request.global_ranks.get(rank).copied().unwrap_or(rank)
    }

    fn site(&self) -> Box<CallSite> {
        Box::new(CallSite { group: self.request.group.into(), call: "set-up".into(), seq: None })
    }
}
