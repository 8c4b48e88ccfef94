//! Groups that span hosts. Each rank is a thread with a node of its own, and a label for its host.
#![allow(clippy::unwrap_used)]

#[allow(dead_code, reason = "a group has its own tuning")]
#[path = "../../ringlet-net/tests/simulated/case.rs"]
mod case;

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::{DType, OpType, ReduceOp};
use ringlet_cpu::{Group, GroupConfig, KeyValueStore, Settings, WaitOptions};
use ringlet_kernels::narrow;
use ringlet_work::{Error, Result, UNINTERRUPTED};

use self::case::{Case, KINDS, Party};

/// The host of each rank: even, uneven, interleaved, more than meet in a round, and all apart.
const PLACEMENTS: [&[u8]; 6] = [
    &[0, 0, 1, 1],
    &[0, 1, 1, 1],
    &[0, 1, 0, 1, 1],
    &[0, 1, 2, 3, 4, 0, 2],
    &[0, 1, 2, 2, 1, 0],
    &[0, 1, 2],
];

#[derive(Default)]
struct Store(Mutex<HashMap<String, Vec<u8>>>);

impl KeyValueStore for Store {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.lock().insert(key.into(), value.into());
        Ok(())
    }

    fn try_get(&self, keys: &[String]) -> Result<Option<Vec<Vec<u8>>>> {
        let values = self.0.lock();
        Ok(keys.iter().map(|key| values.get(key).cloned()).collect())
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        let mut values = self.0.lock();
        let value = values.entry(key.into()).or_insert_with(|| "0".into());
        let sum = str::from_utf8(value).unwrap().parse::<i64>().unwrap() + amount;
        *value = sum.to_string().into();
        Ok(sum)
    }

    fn delete(&self, key: &str) {
        self.0.lock().remove(key);
    }

    fn host(&self) -> Option<String> {
        Some("127.0.0.1".into())
    }
}

/// Slots and segments are tiny, so that short messages cross every threshold.
fn on_each_rank(placement: &[u8], work: impl Fn(&Group, usize) + Sync) {
    let store = Store::default();
    std::thread::scope(|scope| {
        for (rank, host) in placement.iter().enumerate() {
            let mut settings = Settings { slot_size: Some(256), ..Settings::default() };
            settings.node.host_label = Some(host.to_string());
            let (name, timeout) = ("test".into(), Duration::from_secs(60));
            let config = GroupConfig {
                name,
                global_ranks: (0..placement.len()).collect(),
                timeout,
                settings,
            };
            let (store, work) = (&store, &work);
            scope.spawn(move || {
                work(&Group::join(store, None, rank, config, UNINTERRUPTED).unwrap(), rank);
            });
        }
    });
}

fn run(group: &Group, party: &mut Party) -> Result<()> {
    group.run_now(&mut party.call, WaitOptions::default(), |_, _| ()).unwrap()
}

#[test]
fn any_collective_gives_what_one_process_would() {
    for (placement, first) in PLACEMENTS.into_iter().zip((0..).step_by(1000)) {
        on_each_rank(placement, |group, rank| {
            for seed in first..first + 250 {
                let (case, hosts) = (Case::random(seed), placement.len());
                // A host's sum need not fit a float8 exactly.
                let rounds_twice = case.dtype.is_float() && case.dtype.size() == 1;
                let dtype = if rounds_twice { DType::BF16 } else { case.dtype };
                let count = case.count * if seed % 5 == 0 { 20 } else { 1 };
                let case = Case { hosts, root: case.root % hosts, dtype, count, ..case };
                let mut party = case.party(rank);
                run(group, &mut party).unwrap();
                case.checker()(rank, &party);
            }
        });
    }
}

#[test]
fn small_narrow_floats_round_once_and_all_ranks_get_the_same_bits_at_any_size() {
    let results = Mutex::new(Vec::new());
    on_each_rank(PLACEMENTS[2], |group, rank| {
        for seed in 0..20 {
            let small = Case::new(OpType::AllReduce, 5, 8);
            let small = Case { dtype: DType::F8E4M3, exact: false, seed, ..small };
            let mut party = small.party(rank);
            run(group, &mut party).unwrap();
            small.checker()(rank, &party);
        }
        let outputs = [7, 100, 9000].map(|count| {
            let mut party =
                Case { exact: false, ..Case::new(OpType::AllReduce, 5, count) }.party(rank);
            run(group, &mut party).unwrap();
            party.outputs[0].1.packed()
        });
        results.lock().push(outputs);
    });
    assert!(results.lock().windows(2).all(|pair| pair[0] == pair[1]));
}

#[test]
fn the_float16_average_of_40000_is_40000() {
    let mut element = [0; 2];
    narrow(DType::F16, &40000f32.to_ne_bytes(), &mut element);
    on_each_rank(PLACEMENTS[2], |group, rank| {
        for count in [1, 100, 5000] {
            let case = Case::new(OpType::AllReduce, 5, count);
            let mut party =
                Case { dtype: DType::F16, op: ReduceOp::Avg, in_place: true, ..case }.party(rank);
            party.call.output().write(&element.repeat(count));
            run(group, &mut party).unwrap();
            assert_eq!(party.outputs[0].1.packed(), element.repeat(count));
        }
    });
}

#[test]
fn every_rank_names_the_odd_one_out_whether_it_leads_follows_or_is_alone() {
    let placement = [0, 1, 1, 2, 2];
    on_each_rank(&placement, |parent, rank| {
        for (op_type, odd) in
            KINDS.into_iter().flat_map(|op_type| [0, 1, 2].map(|odd| (op_type, odd)))
        {
            let usual = Case { root: 4, ..Case::new(op_type, 5, if odd == 1 { 2 } else { 3000 }) };
            let other_kind =
                if op_type == OpType::Barrier { OpType::AllToAll } else { OpType::Barrier };
            let resized = (op_type != OpType::Barrier).then_some(Case { count: 300, ..usual });
            for unusual in resized.into_iter().chain([Case { op_type: other_kind, ..usual }]) {
                let group = parent.split(&[0, 1, 2, 3, 4], parent.config(), UNINTERRUPTED).unwrap();
                let mut party = if rank == odd { unusual } else { usual }.party(rank);
                let error = run(&group, &mut party).unwrap_err();
                assert!(matches!(error, Error::Mismatch { .. }), "{error}");
                assert!(error.ranks().contains(&odd), "{error}");
            }
        }
    });
}
