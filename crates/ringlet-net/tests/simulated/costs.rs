//! Rounds, bytes, connections and memory, against the cost that each algorithm's module gives.

use ringlet_call::{DType, OpType};
use ringlet_net::Tuning;
use ringlet_net::frame::Header;

use crate::case::{Case, KINDS, TINY};
use crate::network::{Conditions, Record};

/// Nothing rides on the first step, and no message here fills a window.
const BULK: Tuning = Tuning { radix: 4, eager: 0, segment: 1 << 14, in_flight: 2 };

/// R: the rounds of the first step.
fn first_step(hosts: usize) -> usize {
    (1..).find(|&rounds| 4usize.pow(rounds) >= hosts).unwrap() as usize
}

/// What a case costs, with the frames' headers taken out.
struct Cost {
    rounds: usize,
    /// By each host.
    sent: Vec<usize>,
    /// The most connections that a host has beyond those of a barrier.
    more_peers: usize,
}

fn rounds(records: &[Record]) -> usize {
    records.iter().map(|record| record.ended as usize).max().unwrap()
}

fn cost(case: Case) -> Cost {
    let records = case.complete(Conditions::IDEAL);
    let barrier = Case { op_type: OpType::Barrier, ..case }.complete(Conditions::IDEAL);
    let pairs = || records.iter().zip(&barrier);
    Cost {
        rounds: rounds(&records),
        sent: pairs().map(|(all, headers)| all.sent - headers.sent).collect(),
        more_peers: pairs().map(|(all, some)| all.peers.len() - some.peers.len()).max().unwrap(),
    }
}

fn bulk(op_type: OpType, hosts: usize, count: usize) -> Case {
    Case { tuning: BULK, ..Case::new(op_type, hosts, count) }
}

#[test]
fn a_barrier_takes_log_rounds_for_any_number_of_hosts() {
    for hosts in (2..70).chain([255, 256, 257, 1000, 1024]) {
        let records = Case::new(OpType::Barrier, hosts, 0).complete(Conditions::IDEAL);
        let r = first_step(hosts);
        assert_eq!(rounds(&records), r, "{hosts}");
        for record in records {
            assert!(record.received <= 3 * r * Header::SIZE && record.peers.len() <= 6 * r);
            if hosts == 4usize.pow(r as u32) {
                assert_eq!((record.sent, record.peers.len()), (3 * r * Header::SIZE, 3 * r));
            }
        }
    }
}

#[test]
fn small_collectives_add_no_round_and_no_connection() {
    for hosts in [2, 3, 4, 13, 64, 1000, 1024] {
        let small = |op_type| {
            let cost = cost(Case { tuning: Tuning::default(), ..Case::new(op_type, hosts, 2) });
            assert_eq!((cost.rounds, cost.more_peers), (first_step(hosts), 0), "{op_type} {hosts}");
            cost.sent
        };
        let total = |op_type| small(op_type).iter().sum::<usize>();
        assert_eq!(total(OpType::Broadcast), (hosts - 1) * 8);
        assert_eq!(total(OpType::Reduce), (hosts - 1) * 8);
        let all_reduce = small(OpType::AllReduce);
        if [4, 64, 1024].contains(&hosts) {
            assert_eq!(all_reduce, vec![3 * first_step(hosts) * 8; hosts]);
        }
        if hosts <= 64 {
            assert_eq!(total(OpType::AllGather), hosts * (hosts - 1) * 8);
            small(OpType::ReduceScatter);
        }
        if hosts <= 4 {
            assert_eq!(total(OpType::AllToAll), hosts * (hosts - 1) * 8);
        }
    }
}

/// Hosts leave the first step in different rounds unless their number is a power of the radix.
fn assert_rounds(cost: &Cost, hosts: usize, after_first_step: usize) {
    let most = first_step(hosts) + after_first_step;
    let least = if hosts == 4usize.pow(first_step(hosts) as u32) { most } else { most - 1 };
    assert!((least..=most).contains(&cost.rounds), "{hosts}: {} for {most}", cost.rounds);
}

#[test]
fn a_ring_all_reduce_is_two_halves_over_two_connections() {
    for (op_type, hosts) in [5, 16, 37]
        .into_iter()
        .flat_map(|hosts| {
            [OpType::AllReduce, OpType::ReduceScatter, OpType::AllGather]
                .map(|op_type| (op_type, hosts))
        })
        .chain([(OpType::AllReduce, 1024)])
    {
        let (halves, count) = if op_type == OpType::AllReduce { (2, hosts) } else { (1, 1) };
        let cost = cost(bulk(op_type, hosts, count));
        assert_rounds(&cost, hosts, halves * (hosts - 1));
        assert_eq!(cost.sent, vec![halves * (hosts - 1) * 4; hosts]);
        assert!(cost.more_peers <= 2);
    }
}

#[test]
fn a_ring_keeps_a_window_in_flight() {
    let (hosts, laps) = (16, 5);
    let cost = cost(Case::new(OpType::AllReduce, hosts, laps * hosts * TINY.window() / 4));
    // A lap's first round is sent with the last round of the lap before.
    assert_rounds(&cost, hosts, laps * (2 * (hosts - 1) - 1) + 1);
}

#[test]
fn narrow_floats_stay_narrow_on_the_wire_and_take_two_rounds() {
    for hosts in [2, 4, 7, 256] {
        let narrow =
            |op_type, count| cost(Case { dtype: DType::BF16, ..bulk(op_type, hosts, count) });
        let (whole, half) = (narrow(OpType::AllReduce, hosts), narrow(OpType::ReduceScatter, 1));
        assert_rounds(&whole, hosts, 2);
        assert_rounds(&half, hosts, 1);
        assert_eq!(whole.sent, vec![2 * (hosts - 1) * 2; hosts]);
        assert_eq!(half.sent, vec![(hosts - 1) * 2; hosts]);
    }
}

#[test]
fn trees_send_the_message_once_along_each_edge() {
    for (op_type, hosts) in [2, 4, 7, 64, 1024]
        .into_iter()
        .flat_map(|hosts| [OpType::Broadcast, OpType::Reduce].map(|op_type| (op_type, hosts)))
    {
        let binary = cost(bulk(op_type, hosts, 10));
        assert_rounds(&binary, hosts, hosts.ilog2() as usize);
        assert_eq!(binary.sent.iter().sum::<usize>(), (hosts - 1) * 40);
        assert!(binary.sent.iter().all(|&sent| sent <= 2 * 40) && binary.more_peers <= 3);
        if hosts <= 64 {
            let len = 2 * hosts * TINY.segment;
            let chain = cost(Case::new(op_type, hosts, len / 4));
            assert_rounds(&chain, hosts, hosts - 1);
            assert_eq!(chain.sent.iter().filter(|&&sent| sent == len).count(), hosts - 1);
        }
    }
}

#[test]
fn pairwise_parts_cross_the_network_once_in_one_round() {
    for (op_type, hosts, parts) in [
        (OpType::AllToAll, 4, 4 * 3),
        (OpType::AllToAll, 256, 256 * 255),
        (OpType::Gather, 1024, 1023),
        (OpType::Scatter, 1024, 1023),
    ] {
        let cost = cost(bulk(op_type, hosts, 3));
        assert_rounds(&cost, hosts, 1);
        assert_eq!(cost.sent.iter().sum::<usize>(), parts * 12);
    }
    assert_eq!(cost(bulk(OpType::AllToAll, 64, 0)).more_peers, 0);
}

#[test]
fn buffers_do_not_grow_with_the_message() {
    for (op_type, dtype) in KINDS.into_iter().flat_map(|k| [DType::F32, DType::F16].map(|t| (k, t)))
    {
        let case = Case { dtype, strided: true, ..Case::new(op_type, 6, 2000) };
        let hosts = case.hosts();
        case.complete_on(&hosts, Conditions::IDEAL);
        assert!(hosts.iter().all(|host| host.buffered() <= 4 * TINY.window()), "{case:?}");
    }
}
