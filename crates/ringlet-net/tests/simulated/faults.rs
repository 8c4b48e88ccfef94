//! A host dies, or a link is cut, at every step of every algorithm.

use std::collections::BTreeSet;

use ringlet_call::{DType, ReduceOp};

use crate::case::{Case, KINDS};
use crate::network::{Conditions, Fault, Outcome, Record};

/// Between them these take every algorithm, on hosts that meet in one round and in two.
fn cases() -> impl Iterator<Item = Case> {
    let shapes = [(3, 2), (3, 20), (3, 75), (5, 1), (5, 30)];
    let plain =
        KINDS.into_iter().flat_map(move |op_type| shapes.map(|(p, n)| Case::new(op_type, p, n)));
    plain.flat_map(|case| {
        let narrow = Case { dtype: DType::BF16, op: ReduceOp::PremulSum, ..case };
        [Some(case), case.op_type.reduces().then_some(narrow)].into_iter().flatten()
    })
}

/// Whoever finished has the right answer, as `run_on` checks. The rest must be waiting for a host
/// in `blamed`, or for one that is: the trail that a diagnosis follows leads to the fault.
fn assert_trail_leads_to(records: &[Record], mut blamed: BTreeSet<usize>, context: (Case, Fault)) {
    for _ in records {
        for (host, record) in records.iter().enumerate() {
            if matches!(&record.outcome, Outcome::Stuck(wanted) if !wanted.is_disjoint(&blamed)) {
                blamed.insert(host);
            }
        }
    }
    for (host, record) in records.iter().enumerate() {
        let is_stuck = matches!(record.outcome, Outcome::Stuck(_));
        assert!(!is_stuck || blamed.contains(&host), "{context:?}: {records:?}");
    }
}

/// Runs each case with a fault at each of the victim's steps. Returns how many left a host stuck.
fn at_every_step(cuts: bool) -> usize {
    let mut stalled = 0;
    for (case, seed) in cases().zip(0..) {
        let conditions = Conditions { seed, jitter: 3, capacity: 48, ..Conditions::IDEAL };
        for (host, healthy) in case.complete(conditions).into_iter().enumerate() {
            let peers = Vec::from_iter(healthy.peers);
            for after in 0..healthy.steps {
                let cut = cuts.then(|| peers[(after + seed as usize) % peers.len()]);
                let fault = Fault { host, after, cut };
                let records =
                    case.run_on(&case.hosts(), Conditions { fault: Some(fault), ..conditions });
                let waits = |(a, b): (usize, usize)| {
                    matches!(&records[a].outcome, Outcome::Stuck(on) if on.contains(&b))
                        .then_some(a)
                };
                let blamed = match cut {
                    Some(peer) => {
                        [(host, peer), (peer, host)].into_iter().filter_map(waits).collect()
                    }
                    None => BTreeSet::from([host]),
                };
                assert_trail_leads_to(&records, blamed, (case, fault));
                stalled +=
                    usize::from(records.iter().any(|r| matches!(r.outcome, Outcome::Stuck(_))));
            }
        }
    }
    stalled
}

#[test]
fn a_death_at_any_step_gives_no_wrong_answer_and_a_trail_to_the_victim() {
    assert!(at_every_step(false) > 1000);
}

#[test]
fn a_cut_at_any_step_gives_no_wrong_answer_and_a_trail_to_one_of_its_ends() {
    assert!(at_every_step(true) > 1000);
}
