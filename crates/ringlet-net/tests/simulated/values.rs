//! Right answers, equal bits, and mismatches.

use fastrand::Rng;
use ringlet_call::{DType, OpType, ReduceOp};

use crate::case::{Case, KINDS};
use crate::network::{Conditions, Outcome};
use crate::trial::{self, assert_settled};

#[test]
fn any_collective_gives_what_one_process_would() {
    for seed in 0..2000 {
        Case::random(seed).complete(Conditions::rough(seed));
    }
}

#[test]
fn every_op_and_type_goes_through_every_reduction() {
    for (&dtype, op) in DType::NAMED.iter().flat_map(|dtype| ReduceOp::ALL.map(|op| (dtype, op))) {
        for op_type in KINDS.into_iter().filter(|op_type| op_type.reduces() && op.accepts(dtype)) {
            for (hosts, count) in [(3, 2), (3, 70), (6, 1), (6, 101)] {
                Case { dtype, op, ..Case::new(op_type, hosts, count) }.complete(Conditions::IDEAL);
            }
        }
    }
}

fn outputs(case: &Case, conditions: Conditions) -> Vec<Vec<u8>> {
    let mut parties = case.parties();
    assert_settled(&trial::run(&case.hosts(), &mut parties, conditions), case);
    parties.iter().flat_map(|party| &party.outputs).map(|(_, array)| array.packed()).collect()
}

#[test]
fn bits_are_equal_on_all_hosts_and_in_every_run() {
    for (hosts, count) in [2, 3, 5, 7, 18].into_iter().flat_map(|p| [3, 40, 500].map(|n| (p, n))) {
        for op_type in KINDS.into_iter().filter(|op_type| op_type.reduces()) {
            let count = if op_type == OpType::ReduceScatter { count / hosts + 1 } else { count };
            let case = Case { exact: false, ..Case::new(op_type, hosts, count) };
            let first = outputs(&case, Conditions::IDEAL);
            assert!(op_type != OpType::AllReduce || first.iter().all(|bits| *bits == first[0]));
            for seed in 0..3 {
                let laid_out = Case { strided: seed == 1, in_place: seed == 2, ..case };
                assert_eq!(outputs(&laid_out, Conditions::rough(seed)), first, "{case:?}");
            }
        }
    }
}

/// The reference adds in float32 and rounds once. With so few bits in each term its sums are
/// exact, so any rounding on the way would show.
#[test]
fn narrow_floats_round_once_however_many_hosts_there_are() {
    for (dtype, op) in [(DType::F8E4M3, ReduceOp::Sum), (DType::F8E5M2Fnuz, ReduceOp::Avg)] {
        for op_type in KINDS.into_iter().filter(|op_type| op_type.reduces()) {
            for (hosts, count) in [(3, 5), (37, 2), (37, 90)] {
                let case = Case { dtype, op, exact: false, ..Case::new(op_type, hosts, count) };
                case.complete(Conditions::IDEAL);
            }
        }
    }
    for dtype in [DType::BF16, DType::F16] {
        let case = Case { dtype, exact: false, ..Case::new(OpType::AllReduce, 37, 900) };
        case.complete(Conditions::IDEAL);
    }
}

/// Changes one thing about `case`, or nothing that matters to its operation.
fn altered(case: Case, rng: &mut Rng, me: usize) -> Option<Case> {
    let has_data = case.op_type != OpType::Barrier && case.count > 0;
    match rng.u8(..5) {
        0 => rng
            .choice(KINDS)
            .filter(|&op_type| op_type != case.op_type)
            .map(|op_type| Case { op_type, ..case }),
        1 => has_data.then_some(Case { count: case.count + 1, ..case }),
        2 => has_data.then_some(Case { dtype: DType::I32, ..case }),
        3 => (case.op_type.is_rooted() && case.root != me).then_some(Case { root: me, ..case }),
        // Large against small, so that the hosts pick different algorithms.
        _ => has_data.then_some(Case { count: if case.count > 9 { 0 } else { 200 }, ..case }),
    }
}

#[test]
fn a_mismatch_stops_every_host_and_spoils_no_later_call() {
    for seed in 0..1000 {
        let mut rng = Rng::with_seed(seed);
        let Case { op_type, hosts, count, tuning, .. } = Case::random(seed);
        let case = Case { tuning, ..Case::new(op_type, hosts + 1, count.min(60)) };
        let odd = rng.usize(..case.hosts);
        let Some(other) = altered(case, &mut rng, odd) else { continue };
        let (hosts, mut parties) = (case.hosts(), case.parties());
        parties[odd] = other.party(odd);
        let records = trial::run(&hosts, &mut parties, Conditions::rough(seed));
        assert_settled(&records, &case);
        let agreed =
            matches!(records[0].outcome, Outcome::Finished(fingerprint) if fingerprint.is_agreed());
        assert!(!agreed, "{case:?} {other:?}");
        case.complete_on(&hosts, Conditions::IDEAL);
    }
}

#[test]
fn hosts_that_each_think_they_are_the_root_all_find_out() {
    for op_type in KINDS.into_iter().filter(|op_type| op_type.is_rooted()) {
        for (hosts, count) in [(2, 1), (2, 100), (11, 1), (11, 100)] {
            let case = Case::new(op_type, hosts, count);
            let mut parties: Vec<_> =
                (0..hosts).map(|root| Case { root, ..case }.party(root)).collect();
            let records = trial::run(&case.hosts(), &mut parties, Conditions::rough(1));
            assert_settled(&records, &case);
            assert!(matches!(records[0].outcome, Outcome::Finished(s) if s.hash == 0));
        }
    }
}
