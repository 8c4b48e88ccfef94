//! Ranks that meet in a seeded order and on virtual time, through a store that outlasts them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use ringlet_work::{Error, Rank, Result};

use super::JoinRequest;
use super::directory::{Key, Token};
use super::rendezvous::Rendezvous;
use super::store_keys::{Announcement, KeyValueStore, RENDEZVOUS_KEY, StoreKeys};
use crate::settings::Settings;

const SEEDS: u64 = 300;
/// In milliseconds, like every time here. Ranks come in the first `LATEST`.
const TIMEOUT: u64 = 2000;
const LATEST: u64 = 200;

type Store = RefCell<BTreeMap<String, Vec<u8>>>;

/// One process's way to the store. The process dies in the call after its last.
struct Client<'a> {
    store: &'a Store,
    calls_left: Cell<usize>,
}

impl Client<'_> {
    fn call<T>(&self, call: impl FnOnce(&mut BTreeMap<String, Vec<u8>>) -> T) -> Result<T> {
        self.calls_left.set(self.calls_left.get().checked_sub(1).ok_or(Error::Interrupted)?);
        Ok(call(&mut self.store.borrow_mut()))
    }
}

impl KeyValueStore for Client<'_> {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call(|values| _ = values.insert(key.into(), value.into()))
    }

    fn try_get(&self, keys: &[String]) -> Result<Option<Vec<Vec<u8>>>> {
        self.call(|values| keys.iter().map(|key| values.get(key).cloned()).collect())
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.call(|values| {
            let value = values.entry(key.into()).or_insert_with(|| "0".into());
            let sum = str::from_utf8(value).unwrap().parse::<i64>().unwrap() + amount;
            *value = sum.to_string().into();
            sum
        })
    }

    fn delete(&self, key: &str) {
        let _ = self.call(|values| values.remove(key));
    }

    fn host(&self) -> Option<String> {
        None
    }
}

#[derive(Clone, Copy)]
struct Process {
    rank: Rank,
    size: usize,
    token: Token,
    job: Option<&'static str>,
    secret: Option<Key>,
    calls: usize,
}

/// The job's key, and the token and the content of each rank in each of two rounds.
type Outcome = Result<(Key, Vec<(Token, Vec<u8>)>)>;

fn job(rng: &mut Rng, size: usize) -> Vec<Process> {
    let secret = rng.choice([None, Some([1; 32]), Some([2; 32])]).flatten();
    let mut token = || Token(std::array::from_fn(|_| rng.u8(..)));
    (0..size)
        .map(|rank| Process { rank, size, token: token(), job: None, secret, calls: usize::MAX })
        .collect()
}

fn seeded(seed: u64) -> (Rng, Store, Vec<Process>) {
    println!("seed {seed}");
    let mut rng = Rng::with_seed(seed);
    let size = rng.usize(3..=9);
    let processes = job(&mut rng, size);
    (rng, Store::default(), processes)
}

/// Runs two rounds. Only `processes` are alive.
fn meet(rng: &mut Rng, store: &Store, processes: &[Process]) -> Vec<Outcome> {
    let (labels, settings) = (Vec::from_iter(0..=processes.len() + 9), Settings::default().node);
    let timeout = Duration::from_millis(TIMEOUT);
    let clients =
        Vec::from_iter(processes.iter().map(|it| Client { store, calls_left: it.calls.into() }));
    let request = |(&Process { rank, size, job, .. }, store)| JoinRequest {
        store: store as &Client<'_>,
        job,
        rank,
        group: "0",
        global_ranks: &labels[..size],
        settings: &settings,
        warn_after: Duration::MAX,
        timeout,
    };
    let requests: Vec<_> = processes.iter().zip(&clients).map(request).collect();
    let is_alive = |token| processes.iter().any(|it| it.token == token);

    let mut waiting = BTreeMap::new();
    for (index, (Process { token, secret, .. }, request)) in
        processes.iter().zip(&requests).enumerate()
    {
        let key = [token.0[0] | 1; 32];
        let process = ringlet_work::Process { host: token.to_string(), pid: 1 };
        let rendezvous = Rendezvous::new(request, *secret, *token, process, key, &is_alive);
        let begins = rng.u64(..LATEST);
        waiting.insert((begins, index), (rendezvous, begins, None));
    }
    let mut outcomes = BTreeMap::new();
    while let Some(((now, index), (mut rendezvous, began, mut first))) = waiting.pop_first() {
        let content = vec![processes[index].rank as u8, u8::from(first.is_some())];
        match (rendezvous.poll(&|_| Ok(content.clone()), now - began >= TIMEOUT), first.take()) {
            (Err(error), _) => _ = outcomes.insert(index, Err(error)),
            (Ok(Some((_, second))), Some((key, first))) => {
                let infos = Vec::into_iter(first).chain(second).map(|it| (it.token, it.content));
                outcomes.insert(index, Ok((key, infos.collect())));
            }
            (Ok(table), first) => {
                waiting.insert((now + rng.u64(1..25), index), (rendezvous, began, first.or(table)));
            }
        }
    }
    outcomes.into_values().collect()
}

fn right_outcome(processes: &[Process]) -> Outcome {
    let round = |round| processes.iter().map(move |it| (it.token, vec![it.rank as u8, round]));
    Ok(([processes[0].token.0[0] | 1; 32], round(0).chain(round(1)).collect()))
}

#[test]
fn ranks_meet_in_any_order_and_leave_one_key() {
    for seed in 0..SEEDS {
        let (mut rng, store, processes) = seeded(seed);
        let outcomes = meet(&mut rng, &store, &processes);
        assert_eq!(outcomes, vec![right_outcome(&processes); processes.len()]);
        assert_eq!(Vec::from_iter(store.take().into_keys()), [RENDEZVOUS_KEY]);
    }
}

#[test]
fn crashes_give_no_wrong_table_and_a_restart_ignores_what_they_left() {
    for seed in 0..SEEDS {
        let (mut rng, store, mut processes) = seeded(seed);
        for _ in 0..3 {
            let victim = rng.usize(..processes.len());
            processes[victim].calls = rng.usize(..40);
            for outcome in meet(&mut rng, &store, &processes) {
                match outcome {
                    Err(Error::Interrupted) => {}
                    Err(error) => assert!(matches!(error, Error::PeerTimeout { .. }), "{error}"),
                    table => assert_eq!(table, right_outcome(&processes)),
                }
            }
            let size = rng.usize(1..=9);
            processes = job(&mut rng, size);
        }
        let outcomes = meet(&mut rng, &store, &processes);
        assert_eq!(outcomes, vec![right_outcome(&processes); processes.len()]);
    }
}

#[test]
fn all_name_the_rank_that_never_comes() {
    for seed in 0..SEEDS {
        let (mut rng, store, mut processes) = seeded(seed);
        let absent = processes.remove(rng.usize(..processes.len())).rank;
        for error in meet(&mut rng, &store, &processes).into_iter().map(Result::unwrap_err) {
            assert!(
                matches!(error, Error::PeerTimeout { .. }) && error.ranks() == [absent],
                "{error}"
            );
        }
    }
}

#[test]
fn a_rank_taken_twice_or_another_world_size_is_refused() {
    for seed in 0..SEEDS {
        let (mut rng, store, mut processes) = seeded(seed);
        let odd = rng.usize(2..processes.len());
        let words = if seed % 2 == 0 {
            processes[odd].rank = rng.usize(..odd);
            format!("two processes are rank {}", processes[odd].rank)
        } else {
            processes[odd].size += 1;
            format!("has world size {}", processes[odd].size)
        };
        let errors = meet(&mut rng, &store, &processes).into_iter().map(Result::unwrap_err);
        let texts: Vec<_> = errors.map(|error| error.to_string()).collect();
        assert!(texts[0].contains(&words) && texts[odd].contains(&words), "{texts:#?}");
    }
}

#[test]
fn a_rank_of_another_job_is_refused_and_a_dead_job_is_ignored() {
    for seed in 0..SEEDS {
        let (mut rng, store, mut processes) = seeded(seed);
        let odd = rng.usize(1..processes.len());
        processes.iter_mut().for_each(|it| it.job = Some("a"));
        processes[odd].job = Some("b");
        // It dies with the store open.
        processes[0].calls = 30;
        let outcomes = meet(&mut rng, &store, &processes);
        assert!(outcomes.iter().all(Result::is_err));
        let error = outcomes[odd].as_ref().unwrap_err();
        assert!(matches!(error, Error::Mismatch { .. }) && error.ranks() == [odd], "{error}");

        let mut next = job(&mut rng, 4);
        // A rank that knows of no job may join any.
        next[..3].iter_mut().for_each(|it| it.job = Some("c"));
        assert_eq!(meet(&mut rng, &store, &next), vec![right_outcome(&next); 4]);
    }
}

#[test]
fn a_rank_with_another_secret_or_none_is_refused_and_all_say_why() {
    for seed in 0..SEEDS {
        let (mut rng, store, mut processes) = seeded(seed);
        let odd = rng.usize(..processes.len());
        let has_none = rng.bool() && processes[odd].secret.is_some();
        processes[odd].secret = (!has_none).then_some([3; 32]);
        for error in meet(&mut rng, &store, &processes).into_iter().map(Result::unwrap_err) {
            assert!(matches!(error, Error::Mismatch { .. }), "{error}");
            assert!(error.to_string().contains("RINGLET_SECRET"), "{error}");
        }
    }
}

#[test]
fn what_was_signed_holds_only_unchanged_and_in_its_own_attempt() {
    let (mut rng, store, mut processes) = seeded(0);
    processes.iter_mut().for_each(|it| it.secret = Some([3; 32]));
    meet(&mut rng, &store, &processes);
    let client = Client { store: &store, calls_left: usize::MAX.into() };
    let keys = StoreKeys { store: &client, secret: Some([3; 32]), group: "0" };
    let Ok(Some((Announcement::Table { infos, .. }, None))) = keys.announcement() else {
        panic!("the table is not there");
    };
    let table = store.borrow()[RENDEZVOUS_KEY].clone();
    for at in 0..table.len() {
        let mut changed = table.clone();
        changed[at] ^= 1;
        client.set(RENDEZVOUS_KEY, &changed).unwrap();
        assert!(!matches!(keys.announcement(), Ok(Some((_, None)))), "byte {at}");
    }

    let attempts = [0, 1].map(|rank| (infos[rank].token, 0));
    let [old, new] = attempts.map(|attempt| keys.post(attempt, &infos[1], true).unwrap());
    let replayed = store.borrow()[&old].clone();
    client.set(&new, &replayed).unwrap();
    let is_refused = |attempt| keys.infos(attempt, 0, 1).unwrap()[0].1.is_some();
    assert_eq!(attempts.map(is_refused), [false, true]);
}
