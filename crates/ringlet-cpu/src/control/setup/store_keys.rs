//! The keys and values that ranks keep in the store while they meet. With a job's secret each value
//! is signed, together with its group and its place.

use ringlet_work::handshake::{Proof, Secret};
use ringlet_work::{Error, Process, Rank, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::directory::{Key, Token};
use crate::control::protocol::{VERSION, version_mismatch};

/// The little that set-up needs of a store. No call may wait for a key.
pub trait KeyValueStore {
    /// Stores `value` under `key`.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;
    /// The values of `keys`, if all exist.
    fn try_get(&self, keys: &[String]) -> Result<Option<Vec<Vec<u8>>>>;
    /// Adds to a counter that begins at 0, and returns the sum.
    fn add(&self, key: &str, amount: i64) -> Result<i64>;
    /// Removes `key`, if the store can.
    fn delete(&self, key: &str);
    /// The host that serves the store, if it is on a network.
    fn host(&self) -> Option<String>;
}

/// The one key that stays after set-up, so that a latecomer can tell that it is one.
pub const RENDEZVOUS_KEY: &str = "ringlet";

/// What one rank says in one round.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PeerInfo {
    pub(super) rank: Rank,
    pub(super) size: usize,
    pub(super) token: Token,
    pub(super) process: Process,
    pub(super) content: Vec<u8>,
}

/// What rank 0, the leader, tells all. Its token names the attempt.
#[derive(Serialize, Deserialize)]
pub(super) enum Announcement {
    Open { leader: Token, process: Process, job: Option<String> },
    Table { round: u8, key: Key, infos: Vec<PeerInfo> },
    Failed { leader: Token, error: Error },
}

/// A round of one attempt: its leader, and its number from 0.
pub(super) type Round = (Token, u8);

/// A value as it was read. If its writer does not have this rank's secret, it comes with what that
/// writer has instead, and is good for nothing but telling it so.
pub(super) type Checked<T> = (T, Option<&'static str>);

pub(super) struct StoreKeys<'a> {
    pub(super) store: &'a dyn KeyValueStore,
    pub(super) secret: Option<Key>,
    pub(super) group: &'a str,
}

impl StoreKeys<'_> {
    fn signer(&self, place: &str) -> Option<Secret> {
        self.secret.map(|secret| Secret::new(&secret, format!("{place} {}", self.group).as_bytes()))
    }

    fn sign(&self, place: &str, value: &impl Serialize) -> Result<Vec<u8>> {
        let body = encode(value)?;
        encode(&(self.signer(place).map(|signer| signer.sign(&body)), body))
    }

    fn check<T: DeserializeOwned>(&self, place: &str, value: &[u8]) -> Result<Checked<T>> {
        let (proof, body): (Option<Proof>, Vec<u8>) = decode(value)?;
        let instead = match (self.signer(place), proof) {
            (None, None) => None,
            (None, Some(_)) => Some("RINGLET_SECRET set"),
            (Some(_), None) => Some("no RINGLET_SECRET"),
            (Some(signer), Some(proof)) => {
                (!signer.verify(&body, &proof)).then_some("another RINGLET_SECRET")
            }
        };
        Ok((decode(&body)?, instead))
    }

    pub(super) fn announce(&self, announcement: &Announcement) -> Result<()> {
        self.store.set(RENDEZVOUS_KEY, &self.sign(RENDEZVOUS_KEY, announcement)?)
    }

    pub(super) fn announcement(&self) -> Result<Option<Checked<Announcement>>> {
        let Some(values) = self.store.try_get(&[RENDEZVOUS_KEY.into()])? else { return Ok(None) };
        values.first().map(|value| self.check(RENDEZVOUS_KEY, value)).transpose()
    }

    /// Posts `info` under the round's next number, and returns its key. If it is not `to_join`,
    /// it is signed for no place, so that it can only be refused.
    pub(super) fn post(&self, round: Round, info: &PeerInfo, to_join: bool) -> Result<String> {
        let key = info_key(round, self.store.add(&counter_key(round), 1)?);
        let place = if to_join { counter_key(round) } else { String::new() };
        self.store.set(&key, &self.sign(&place, info)?)?;
        Ok(key)
    }

    /// The entries after the first `known`, up to the `most`th; none while one is being posted.
    pub(super) fn infos(
        &self,
        round: Round,
        known: usize,
        most: usize,
    ) -> Result<Vec<Checked<PeerInfo>>> {
        let place = counter_key(round);
        let numbers = known as i64 + 1..=self.store.add(&place, 0)?.min(most as i64);
        let keys: Vec<_> = numbers.map(|number| info_key(round, number)).collect();
        let values = if keys.is_empty() { None } else { self.store.try_get(&keys)? };
        values.unwrap_or_default().iter().map(|value| self.check(&place, value)).collect()
    }
}

pub(super) fn counter_key((leader, number): Round) -> String {
    format!("{RENDEZVOUS_KEY}/{leader}/{number}")
}

fn info_key(round: Round, number: i64) -> String {
    format!("{}/{number}", counter_key(round))
}

/// Every value begins with the protocol's version.
pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_extend(value, VERSION.to_le_bytes().to_vec())
        .map_err(|cause| Error::system("encode a rank's entry for the store", cause))
}

pub(super) fn decode<T: DeserializeOwned>(value: &[u8]) -> Result<T> {
    let (version, rest) = value.split_first_chunk().unwrap_or((&[0; 2], &[]));
    match u16::from_le_bytes(*version) {
        VERSION => postcard::from_bytes(rest)
            .map_err(|cause| Error::system("read a rank's entry in the store", cause)),
        theirs => Err(Error::System(version_mismatch(theirs))),
    }
}
