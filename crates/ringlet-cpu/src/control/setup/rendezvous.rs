//! Rounds of all-gather through a key-value store, which may hold the keys of earlier attempts.
//! It is polled, and owns no clock, socket or randomness.
//!
//! Steps: rank 0 posts its token in the store. Every rank takes a number under that token and
//!   posts its entry there. Rank 0 checks the entries and posts them all as the table.
//! Cost: each rank writes once and reads the table once; rank 0 reads the entries in one batch.
//!   While it waits, a rank polls one key.
//! Safe: a rank accepts only a table that holds its own random token, and posts again whenever
//!   rank 0's changes, so it never acts on what a dead incarnation left behind. It does not post
//!   for the rank 0 of another job. With a secret, no table holds an entry that was not signed for
//!   this attempt, and no rank takes a table that is not signed.

use std::collections::HashSet;
use std::mem::take;
use std::time::Duration;

use ringlet_work::{CallSite, Error, NamedRanks, Process, Rank, Result};

use super::JoinRequest;
use super::directory::{Key, Token};
use super::store_keys::{Announcement, Checked, PeerInfo, StoreKeys, counter_key};
use crate::monitor::warn_of_wait;

const SECRET_ADVICE: &str = "set RINGLET_SECRET alike on every rank";

/// The job's key, which only the first round gives, and what every rank said.
type Table = (Key, Vec<PeerInfo>);

/// Makes this rank's content, given the token of rank 0.
type Content<'a> = &'a dyn Fn(Token) -> Result<Vec<u8>>;

pub(super) struct Rendezvous<'a> {
    pub(super) request: &'a JoinRequest<'a>,
    store: StoreKeys<'a>,
    /// Whether a rank with this token is alive on this host.
    is_alive: &'a dyn Fn(Token) -> bool,
    pub(super) me: PeerInfo,
    key: Key,
    /// The rank 0 that this rank has joined.
    pub(super) leader: Option<Token>,
    leader_process: Option<Process>,
    /// Whether that one opened the group with this rank's secret.
    has_trusted_leader: bool,
    /// What to say, if the store was last opened by another job.
    other_job: Option<String>,
    /// Why this rank and another will not have each other.
    other_secret: Option<(NamedRanks, String)>,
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
        secret: Option<Key>,
        token: Token,
        process: Process,
        key: Key,
        is_alive: &'a dyn Fn(Token) -> bool,
    ) -> Self {
        let (rank, size) = (request.rank, request.global_ranks.len());
        let me = PeerInfo { rank, size, token, process, content: Vec::new() };
        let (leader, leader_process, other_job, other_secret) = Default::default();
        let (round, posted, infos, has_announced_failure) = Default::default();
        let store = StoreKeys { store: request.store, secret, group: request.group };
        Self {
            request,
            store,
            is_alive,
            me,
            key,
            leader,
            leader_process,
            has_trusted_leader: false,
            other_job,
            other_secret,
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
            let error = error.clone().on_rank(self.request.group, self.name(&self.me));
            let failed = Announcement::Failed { leader: self.me.token, error };
            self.has_announced_failure = self.store.announce(&failed).is_ok();
        }
        self.round += u8::from(matches!(step, Ok(Some(_))));
        step
    }

    fn lead(&mut self, content: Content<'_>) -> Result<Option<Table>> {
        let (me, round) = (self.me.token, self.round);
        if self.leader.replace(me).is_none() {
            self.open()?;
        }
        if self.infos.is_empty() {
            self.me.content = content(me)?;
            self.infos.push(self.me.clone());
        }
        for (info, instead) in self.read_infos(me, self.infos.len() - 1)? {
            if let (None, Some(instead)) = (&self.other_secret, instead) {
                let (rank, me) = (self.name(&info), self.name(&self.me));
                let says = format!("{rank} has {instead}, unlike {me}; {SECRET_ADVICE}");
                self.other_secret = Some((rank, says));
            }
            self.infos.push(info);
        }
        self.infos.sort_by_key(|info| info.rank);
        // Only once all have come, so that each hears why.
        if self.infos.len() >= self.me.size {
            self.check_secret()?;
        }
        self.check(&self.infos)?;
        if self.infos.len() == self.me.size {
            let (key, infos) = (take(&mut self.key), take(&mut self.infos));
            self.store.announce(&Announcement::Table { round, key, infos: infos.clone() })?;
            self.store.store.delete(&counter_key((me, round)));
            return Ok(Some((key, infos)));
        }
        match (round == 0).then(|| self.store.announcement()).transpose()? {
            Some(Some((Announcement::Open { leader, process, .. }, instead))) if leader != me => {
                // Another process is rank 0 too. Our entry tells it so.
                self.store.post((leader, round), &self.me, instead.is_none())?;
                Err(self.duplicate(0, &self.me.process, &process))
            }
            // The leader of the last group at this store has tidied up only now.
            Some(None) => self.open().map(|()| None),
            _ => Ok(None),
        }
    }

    fn open(&self) -> Result<()> {
        let (process, job) = (self.me.process.clone(), self.request.job.map(String::from));
        self.store.announce(&Announcement::Open { leader: self.me.token, process, job })
    }

    fn follow(&mut self, content: Content<'_>) -> Result<Option<Table>> {
        let announcement = match self.store.announcement()? {
            Some((announcement, None)) => {
                self.other_secret = None;
                Some(announcement)
            }
            Some((announcement, Some(instead))) => self.hear_stranger(announcement, instead)?,
            None => None,
        };
        match announcement {
            Some(Announcement::Open { leader, process, job: Some(job) })
                if self.request.job.is_some_and(|own| own != job) =>
            {
                self.other_job = Some(self.two_jobs(&process, &job));
                // One that is not seen to be alive may be a job that died here.
                if let Some(says) = self.other_job.take_if(|_| (self.is_alive)(leader)) {
                    return Err(self.mismatch(&self.me, says));
                }
            }
            Some(Announcement::Open { leader, process, .. })
                if self.round == 0 && Some(leader) != self.leader =>
            {
                (self.leader, self.leader_process, self.other_job) =
                    (Some(leader), Some(process), None);
                self.has_trusted_leader = self.other_secret.is_none();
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
            let to_join = self.has_trusted_leader;
            self.posted = Some(self.store.post((leader, self.round), &self.me, to_join)?);
        }
        Ok(None)
    }

    /// Takes an announcement that was not made with this rank's secret. It may be an earlier job's,
    /// so an open group is asked, and its refusal awaited.
    fn hear_stranger(
        &mut self,
        announcement: Announcement,
        instead: &str,
    ) -> Result<Option<Announcement>> {
        let says = format!(
            "the group was opened by a rank 0 with {instead}, unlike {}",
            self.name(&self.me)
        );
        self.other_secret = Some((self.name(&self.me), format!("{says}; {SECRET_ADVICE}")));
        let is_refused = match &announcement {
            Announcement::Open { .. } => return Ok(Some(announcement)),
            Announcement::Table { infos, .. } => {
                self.leader.is_some_and(|leader| infos.iter().any(|it| it.token == leader))
                    || self.check_not_replaced(infos).is_err()
            }
            Announcement::Failed { leader, .. } => Some(*leader) == self.leader,
        };
        if is_refused { self.check_secret().map(|()| None) } else { Ok(None) }
    }

    fn check_secret(&self) -> Result<()> {
        let Some((ranks, says)) = self.other_secret.clone() else { return Ok(()) };
        Err(Error::Mismatch { site: self.site(), ranks, calls: vec![says] })
    }

    fn withdraw(&mut self) {
        self.posted.take().inspect(|key| self.store.store.delete(key));
    }

    fn read_infos(&self, leader: Token, known: usize) -> Result<Vec<Checked<PeerInfo>>> {
        // Leaves room for duplicates, and bounds what a damaged counter can ask for.
        self.store.infos((leader, self.round), known, 2 * self.me.size)
    }

    /// `infos` is sorted by rank.
    fn check(&self, infos: &[PeerInfo]) -> Result<()> {
        if let Some(other) = infos.iter().find(|info| info.size != self.me.size) {
            let says = |it: &PeerInfo| format!("{} has world size {}", self.name(it), it.size);
            return Err(self.mismatch(other, format!("{}, but {}", says(&self.me), says(other))));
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
                let me = self.name(&self.me);
                let says =
                    format!("{me} has world size {size}, but the group formed with {formed}");
                Err(self.mismatch(&self.me, says))
            }
            None => Ok(()),
        }
    }

    fn give_up(&self) -> Error {
        let (ranks, doing) = self.missing();
        Error::PeerTimeout { site: self.site(), ranks, waited: self.request.timeout, doing }
    }

    /// Logs who has not come.
    pub(super) fn warn(&self, waited: Duration) {
        let (ranks, doing) = self.missing();
        warn_of_wait(&self.site(), &ranks, waited, &doing);
    }

    /// Whom this round waits for, and what is known of them.
    fn missing(&self) -> (NamedRanks, Vec<String>) {
        let posted = self.leader.and_then(|leader| self.read_infos(leader, 0).ok());
        let posted = posted.iter().flatten().filter(|_| self.me.rank > 0).map(|(info, _)| info);
        let infos = self.infos.iter().chain(posted);
        let came: HashSet<_> = infos.map(|info| info.rank).chain([0]).collect();
        // Where all the others came, or nobody could, it is rank 0 that is missing.
        let (ranks, doing) = if self.me.rank > 0 && (came.len() == 1 || came.len() >= self.me.size)
        {
            let (label, process) = (self.label(0), self.leader_process.as_ref());
            let doing = "has not opened this group, or has formed it with another process in \
                         this rank's place";
            let known = process.map(|process| NamedRanks::new([(label, process)]));
            (known.unwrap_or_else(|| NamedRanks::unmet([label])), doing.into())
        } else {
            let absent = (0..self.me.size).filter(|rank| !came.contains(rank));
            let doing = format!("never joined; {} of {} ranks did", came.len(), self.me.size);
            (NamedRanks::unmet(absent.map(|rank| self.label(rank))), doing)
        };
        let hint = "a rank that is running may be on another backend, or at another store";
        let other_secret = self.other_secret.clone().map(|(_, says)| says);
        let hint = self.other_job.clone().or(other_secret).unwrap_or_else(|| hint.into());
        let doing = vec![format!("{} {doing}", ranks.numbers()), hint];
        (ranks, doing)
    }

    fn two_jobs(&self, leader: &Process, theirs: &str) -> String {
        let (me, own) = (self.name(&self.me), self.request.job.unwrap_or_default());
        format!(
            "{me} is of job {own:?}, but its store was opened by {leader}, of job {theirs:?}; \
             give each job its own store or MASTER_PORT"
        )
    }

    fn duplicate(&self, rank: Rank, one: &Process, other: &Process) -> Error {
        let label = self.label(rank);
        let calls = vec![format!("two processes are rank {label}: {one} and {other}")];
        Error::Mismatch { site: self.site(), ranks: NamedRanks::new([(label, other)]), calls }
    }

    fn mismatch(&self, odd: &PeerInfo, says: String) -> Error {
        Error::Mismatch { site: self.site(), ranks: self.name(odd), calls: vec![says] }
    }

    fn name(&self, info: &PeerInfo) -> NamedRanks {
        NamedRanks::new([(self.label(info.rank), &info.process)])
    }

    fn label(&self, rank: Rank) -> Rank {
        self.request.global_ranks.get(rank).copied().unwrap_or(rank)
    }

    fn site(&self) -> Box<CallSite> {
        Box::new(CallSite { group: self.request.group.into(), call: "set-up".into(), seq: None })
    }
}
