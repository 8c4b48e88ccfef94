//! Rounds of all-gather through a key-value store, which may hold the keys of earlier attempts.
//!
//! Steps: rank 0 posts a fresh epoch on the notice board. Every rank takes a number under that
//!   epoch and posts its card there. Rank 0 checks the cards and posts them all as the table.
//! Cost: each rank writes once and reads the table once; rank 0 reads the cards in one batch.
//!   While it waits, a rank polls one key.
//! Safe: a rank accepts only a table that holds its own random token, and posts again whenever
//!   the epoch changes, so it never acts on what a dead incarnation left behind.

use std::time::Duration;

use ringlet_work::{CallSite, Deadline, Error, Interrupt, Rank, RankList, Result, TICK};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::board::{Board, Card, Identity, Notice, decode, encode};
use super::directory::{Secret, Token, random};

pub(super) struct Meeting<'a> {
    pub(super) board: Board<'a>,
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
pub(super) struct Minutes<T> {
    pub(super) secret: Secret,
    pub(super) cards: Vec<(Token, T)>,
}

impl Meeting<'_> {
    /// Runs round `round`, from 0. `content` is given the token of rank 0.
    pub(super) fn all_gather<T: Serialize + DeserializeOwned>(
        &mut self,
        round: u8,
        content: impl Fn(Token) -> T,
    ) -> Result<Minutes<T>> {
        let content = |chair| encode(&content(chair));
        let (secret, cards) = match self.me.rank {
            0 => self.chair(round, &content)?,
            _ => self.attend(round, &content)?,
        };
        let cards = cards.iter().map(|card| Ok((card.from.token, decode(&card.content)?)));
        Ok(Minutes { secret, cards: cards.collect::<Result<_>>()? })
    }

    fn chair(&mut self, round: u8, content: Content<'_>) -> Result<(Secret, Vec<Card>)> {
        let no_randomness = |cause| Error::system("draw a random number", cause);
        let epoch = match self.joined {
            Some((epoch, _)) => epoch,
            None => {
                let epoch = u64::from_le_bytes(random().map_err(no_randomness)?);
                self.board.announce(&Notice::Open { epoch, chair: self.me.token })?;
                self.joined = Some((epoch, self.me.token));
                epoch
            }
        };
        let own = Card { from: self.me.clone(), content: content(self.me.token)? };
        let cards = self.collect(epoch, round, own).inspect_err(|error| {
            // This rank may host the store: stay until the others have read why.
            if *error != Error::Interrupted
                && self.board.announce(&Notice::Failed { epoch, error: error.clone() }).is_ok()
            {
                std::thread::sleep(6 * TICK);
            }
        })?;
        let secret = random().map_err(no_randomness)?;
        self.board.announce(&Notice::Table { epoch, round, secret, cards: cards.clone() })?;
        self.board.end_round(epoch, round);
        Ok((secret, cards))
    }

    fn collect(&self, epoch: u64, round: u8, own: Card) -> Result<Vec<Card>> {
        let mut cards = vec![own];
        let mut pause = Pause::new(self.me.size);
        while cards.len() < self.me.size {
            let fresh = self.read_cards(epoch, round, cards.len() - 1)?;
            if !fresh.is_empty() {
                cards.extend(fresh);
                cards.sort_by_key(|card| card.from.rank);
                self.check(&cards)?;
            } else if self.deadline.expired() {
                return Err(self.missing(&cards));
            } else {
                pause.take(self.interrupt)?;
                if round == 0
                    && let Some(Notice::Open { epoch: other, .. }) = self.board.notice()?
                    && other != epoch
                {
                    // Another process is rank 0 too. Our card tells it so.
                    self.post(other, round, cards[0].content.clone())?;
                    return Err(self.duplicate(0, &self.me.process, "another"));
                }
            }
        }
        Ok(cards)
    }

    fn read_cards(&self, epoch: u64, round: u8, known: usize) -> Result<Vec<Card>> {
        // Leaves room for duplicates, and bounds what a damaged counter can ask for.
        self.board.cards(epoch, round, known, 2 * self.me.size)
    }

    fn post(&self, epoch: u64, round: u8, content: Vec<u8>) -> Result<String> {
        self.board.post(epoch, round, &Card { from: self.me.clone(), content })
    }

    /// `cards` is sorted by rank.
    fn check(&self, cards: &[Card]) -> Result<()> {
        if let Some(Card { from, .. }) = cards.iter().find(|card| card.from.size != self.me.size) {
            let says = |who: &Identity| {
                let rank = self.label(who.rank);
                format!("rank {rank} ({}) has world size {}", who.process, who.size)
            };
            let (ranks, calls) = (vec![self.label(from.rank)], vec![says(&self.me), says(from)]);
            return Err(Error::Mismatch { site: self.site(), ranks, calls });
        }
        match cards.windows(2).find(|pair| pair[0].from.rank == pair[1].from.rank) {
            Some([a, b]) => Err(self.duplicate(a.from.rank, &a.from.process, &b.from.process)),
            _ => Ok(()),
        }
    }

    fn attend(&mut self, round: u8, content: Content<'_>) -> Result<(Secret, Vec<Card>)> {
        let mut posted = match self.joined {
            Some((epoch, chair)) => Some(self.post(epoch, round, content(chair)?)?),
            None => None,
        };
        let mut pause = Pause::new(self.me.size);
        loop {
            let joined = self.joined.map(|(epoch, _)| epoch);
            match self.board.notice()? {
                Some(Notice::Open { epoch, chair }) if round == 0 && Some(epoch) != joined => {
                    posted.inspect(|stale| self.board.withdraw(stale));
                    posted = Some(self.post(epoch, round, content(chair)?)?);
                    self.joined = Some((epoch, chair));
                    pause = Pause::new(self.me.size);
                }
                Some(Notice::Table { round: theirs, secret, cards, .. }) => {
                    let holder = cards.get(self.me.rank).map(|card| card.from.token);
                    if holder != Some(self.me.token) {
                        self.check_not_shut_out(&cards)?;
                    } else if theirs == round {
                        posted.inspect(|key| self.board.withdraw(key));
                        return Ok((secret, cards));
                    }
                }
                Some(Notice::Failed { epoch, error }) if Some(epoch) == joined => {
                    return Err(error);
                }
                _ => {}
            }
            if self.deadline.expired() {
                return Err(self.give_up(round));
            }
            pause.take(self.interrupt)?;
        }
    }

    /// A table without this rank is stale, unless it is of a live group that this process was
    /// never in.
    fn check_not_shut_out(&self, cards: &[Card]) -> Result<()> {
        let rival = cards.get(self.me.rank).or(cards.first());
        let was_member = cards.iter().any(|card| card.from.process == self.me.process);
        match rival {
            Some(rival) if !was_member && (self.is_alive)(rival.from.token) => {
                let me = Card { from: self.me.clone(), content: Vec::new() };
                if rival.from.size == self.me.size {
                    return self.check(&[rival.clone(), me]);
                }
                let (rank, size) = (self.label(self.me.rank), self.me.size);
                let calls = vec![format!(
                    "rank {rank} has world size {size}, but the group formed with {}",
                    rival.from.size
                )];
                Err(Error::Mismatch { site: self.site(), ranks: vec![rank], calls })
            }
            _ => Ok(()),
        }
    }

    fn give_up(&self, round: u8) -> Error {
        let cards = self.joined.and_then(|(epoch, _)| self.read_cards(epoch, round, 0).ok());
        let mut cards = cards.unwrap_or_default();
        // Where all the others came, or nobody could, it is rank 0 that is missing.
        if cards.is_empty() || cards.len() + 1 >= self.me.size {
            let doing = "has not opened this group, or has formed it with another process in \
                         this rank's place";
            return self.timed_out(vec![self.label(0)], doing);
        }
        let chair = Identity { rank: 0, ..self.me.clone() };
        cards.push(Card { from: chair, content: Vec::new() });
        self.missing(&cards)
    }

    fn missing(&self, cards: &[Card]) -> Error {
        let came: std::collections::HashSet<_> = cards.iter().map(|card| card.from.rank).collect();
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
struct Pause {
    next: Duration,
    longest: Duration,
}

impl Pause {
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
