//! Rounds of all-gather through a key-value store, which may hold the keys of earlier attempts.
//!
//! Steps: rank 0 posts a fresh epoch in the store. Every rank takes a number under that
//!   epoch and posts its entry there. Rank 0 checks the entries and posts them all as the table.
//! Cost: each rank writes once and reads the table once; rank 0 reads the entries in one batch.
//!   While it waits, a rank polls one key.
//! Safe: a rank accepts only a table that holds its own random token, and posts again whenever
//!   the epoch changes, so it never acts on what a dead incarnation left behind.

use std::time::Duration;

use ringlet_work::{CallSite, Deadline, Error, Interrupt, Rank, RankList, Result, TICK};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::directory::{Secret, Token, random};
use super::store_keys::{Announcement, Identity, PeerInfo, StoreKeys, decode, encode};

pub(super) struct Rendezvous<'a> {
    pub(super) store_keys: StoreKeys<'a>,
    pub(super) me: Identity,
    pub(super) group: &'a str,
    pub(super) global_ranks: &'a [Rank],
    pub(super) deadline: Deadline,
    pub(super) interrupt: Interrupt<'a>,
    /// Whether a rank with this token is alive on this host.
    pub(super) is_alive: fn(Token) -> bool,
    /// The epoch that this rank has posted under, with the token of its rank 0.
    pub(super) joined: Option<(u64, Token)>,
}

/// What every rank said in a round.
pub(super) struct Gathered<T> {
    pub(super) secret: Secret,
    pub(super) infos: Vec<(Token, T)>,
}

impl Rendezvous<'_> {
    /// Runs round `round`, from 0. `content` is given the token of rank 0.
    pub(super) fn all_gather<T: Serialize + DeserializeOwned>(
        &mut self,
        round: u8,
        content: impl Fn(Token) -> T,
    ) -> Result<Gathered<T>> {
        let content = |leader| encode(&content(leader));
        let (secret, infos) = match self.me.rank {
            0 => self.leader(round, &content)?,
            _ => self.follow(round, &content)?,
        };
        let infos = infos.iter().map(|info| Ok((info.from.token, decode(&info.content)?)));
        Ok(Gathered { secret, infos: infos.collect::<Result<_>>()? })
    }

    fn leader(&mut self, round: u8, content: Content<'_>) -> Result<(Secret, Vec<PeerInfo>)> {
        let no_randomness = |cause| Error::system("draw a random number", cause);
        let epoch = match self.joined {
            Some((epoch, _)) => epoch,
            None => {
                let epoch = u64::from_le_bytes(random().map_err(no_randomness)?);
                self.store_keys.announce(&Announcement::Open { epoch, leader: self.me.token })?;
                self.joined = Some((epoch, self.me.token));
                epoch
            }
        };
        let own = PeerInfo { from: self.me.clone(), content: content(self.me.token)? };
        let infos = self.collect(epoch, round, own).inspect_err(|error| {
            // This rank may host the store: stay until the others have read why.
            if *error != Error::Interrupted
                && self
                    .store_keys
                    .announce(&Announcement::Failed { epoch, error: error.clone() })
                    .is_ok()
            {
                std::thread::sleep(6 * TICK);
            }
        })?;
        let secret = random().map_err(no_randomness)?;
        self.store_keys.announce(&Announcement::Table {
            epoch,
            round,
            secret,
            infos: infos.clone(),
        })?;
        self.store_keys.end_round(epoch, round);
        Ok((secret, infos))
    }

    fn collect(&self, epoch: u64, round: u8, own: PeerInfo) -> Result<Vec<PeerInfo>> {
        let mut infos = vec![own];
        let mut backoff = Backoff::new(self.me.size);
        while infos.len() < self.me.size {
            let fresh = self.read_infos(epoch, round, infos.len() - 1)?;
            if !fresh.is_empty() {
                infos.extend(fresh);
                infos.sort_by_key(|info| info.from.rank);
                self.check(&infos)?;
            } else if self.deadline.expired() {
                return Err(self.missing(&infos));
            } else {
                backoff.take(self.interrupt)?;
                if round == 0
                    && let Some(Announcement::Open { epoch: other, .. }) =
                        self.store_keys.announcement()?
                    && other != epoch
                {
                    // Another process is rank 0 too. Our entry tells it so.
                    self.post(other, round, infos[0].content.clone())?;
                    return Err(self.duplicate(0, &self.me.process, "another"));
                }
            }
        }
        Ok(infos)
    }

    fn read_infos(&self, epoch: u64, round: u8, known: usize) -> Result<Vec<PeerInfo>> {
        // Leaves room for duplicates, and bounds what a damaged counter can ask for.
        self.store_keys.infos(epoch, round, known, 2 * self.me.size)
    }

    fn post(&self, epoch: u64, round: u8, content: Vec<u8>) -> Result<String> {
        self.store_keys.post(epoch, round, &PeerInfo { from: self.me.clone(), content })
    }

    /// `infos` is sorted by rank.
    fn check(&self, infos: &[PeerInfo]) -> Result<()> {
        if let Some(PeerInfo { from, .. }) =
            infos.iter().find(|info| info.from.size != self.me.size)
        {
            let says = |who: &Identity| {
                let rank = self.label(who.rank);
                format!("rank {rank} ({}) has world size {}", who.process, who.size)
            };
            let (ranks, calls) = (vec![self.label(from.rank)], vec![says(&self.me), says(from)]);
            return Err(Error::Mismatch { site: self.site(), ranks, calls });
        }
        match infos.windows(2).find(|pair| pair[0].from.rank == pair[1].from.rank) {
            Some([a, b]) => Err(self.duplicate(a.from.rank, &a.from.process, &b.from.process)),
            _ => Ok(()),
        }
    }

    fn follow(&mut self, round: u8, content: Content<'_>) -> Result<(Secret, Vec<PeerInfo>)> {
        let mut posted = match self.joined {
            Some((epoch, leader)) => Some(self.post(epoch, round, content(leader)?)?),
            None => None,
        };
        let mut backoff = Backoff::new(self.me.size);
        loop {
            let joined = self.joined.map(|(epoch, _)| epoch);
            match self.store_keys.announcement()? {
                Some(Announcement::Open { epoch, leader })
                    if round == 0 && Some(epoch) != joined =>
                {
                    posted.inspect(|stale| self.store_keys.withdraw(stale));
                    posted = Some(self.post(epoch, round, content(leader)?)?);
                    self.joined = Some((epoch, leader));
                    backoff = Backoff::new(self.me.size);
                }
                Some(Announcement::Table { round: theirs, secret, infos, .. }) => {
                    let holder = infos.get(self.me.rank).map(|info| info.from.token);
                    if holder != Some(self.me.token) {
                        self.check_not_replaced(&infos)?;
                    } else if theirs == round {
                        posted.inspect(|key| self.store_keys.withdraw(key));
                        return Ok((secret, infos));
                    }
                }
                Some(Announcement::Failed { epoch, error }) if Some(epoch) == joined => {
                    return Err(error);
                }
                _ => {}
            }
            if self.deadline.expired() {
                return Err(self.give_up(round));
            }
            backoff.take(self.interrupt)?;
        }
    }

    /// A table without this rank is stale, unless it is of a live group that this process was
    /// never in.
    fn check_not_replaced(&self, infos: &[PeerInfo]) -> Result<()> {
        let other = infos.get(self.me.rank).or(infos.first());
        let was_member = infos.iter().any(|info| info.from.process == self.me.process);
        match other {
            Some(other) if !was_member && (self.is_alive)(other.from.token) => {
                let me = PeerInfo { from: self.me.clone(), content: Vec::new() };
                if other.from.size == self.me.size {
                    return self.check(&[other.clone(), me]);
                }
                let (rank, size) = (self.label(self.me.rank), self.me.size);
                let calls = vec![format!(
                    "rank {rank} has world size {size}, but the group formed with {}",
                    other.from.size
                )];
                Err(Error::Mismatch { site: self.site(), ranks: vec![rank], calls })
            }
            _ => Ok(()),
        }
    }

    fn give_up(&self, round: u8) -> Error {
        let infos = self.joined.and_then(|(epoch, _)| self.read_infos(epoch, round, 0).ok());
        let mut infos = infos.unwrap_or_default();
        // Where all the others came, or nobody could, it is rank 0 that is missing.
        if infos.is_empty() || infos.len() + 1 >= self.me.size {
            let doing = "has not opened this group, or has formed it with another process in \
                         this rank's place";
            return self.timed_out(vec![self.label(0)], doing);
        }
        let leader = Identity { rank: 0, ..self.me.clone() };
        infos.push(PeerInfo { from: leader, content: Vec::new() });
        self.missing(&infos)
    }

    fn missing(&self, infos: &[PeerInfo]) -> Error {
        let came: std::collections::HashSet<_> = infos.iter().map(|info| info.from.rank).collect();
        let absent = (0..self.me.size).filter(|rank| !came.contains(rank));
        let doing = format!("never joined; {} of {} ranks did", came.len(), self.me.size);
        self.timed_out(absent.map(|rank| self.label(rank)).collect(), &doing)
    }

    fn timed_out(&self, ranks: Vec<Rank>, doing: &str) -> Error {
        let doing = vec![format!("{} {doing}", RankList(&ranks))];
        Error::PeerTimeout { site: self.site(), ranks, waited: self.deadline.allowed(), doing }
    }

    fn duplicate(&self, rank: Rank, one: &str, other: &str) -> Error {
        let rank = self.label(rank);
        let calls = vec![format!("two processes are rank {rank}: {one} and {other}")];
        Error::Mismatch { site: self.site(), ranks: vec![rank], calls }
    }

    fn label(&self, rank: Rank) -> Rank {
        self.global_ranks.get(rank).copied().unwrap_or(rank)
    }

    fn site(&self) -> Box<CallSite> {
        Box::new(CallSite { group: self.group.into(), call: "set-up".into(), seq: None })
    }
}

type Content<'a> = &'a dyn Fn(Token) -> Result<Vec<u8>>;

/// The time between polls: short at first, and longer the more ranks share the store.
struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    fn new(ranks: usize) -> Self {
        let longest = (Duration::from_micros(100) * ranks as u32).clamp(TICK / 2, 5 * TICK);
        Self { next: Duration::from_micros(200), longest }
    }

    fn take(&mut self, interrupt: Interrupt<'_>) -> Result<()> {
        std::thread::sleep(self.next);
        self.next = (self.next * 3 / 2).min(self.longest);
        if interrupt() { Err(Error::Interrupted) } else { Ok(()) }
    }
}
