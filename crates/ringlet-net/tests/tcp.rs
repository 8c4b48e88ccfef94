//! The TCP driver over loopback, with a thread for each rank.
#![allow(clippy::unwrap_used)]

use std::io::Write;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ringlet_call::{
    CollectiveArgs, Collectives, Concat, DType, Exit, OpType, RankInfo, ReduceOp, Reducer, Span,
};
use ringlet_net::piece::Piece;
use ringlet_net::{Connection, Dialer, Extras, Permit, Stream, Striping, Tcp, Tuning};
use ringlet_sys::event::{EventFd, Interest, poll};
use ringlet_sys::socket::{Address, Socket};
use ringlet_work::{Deadline, Error, Monitor, Rank, Result, Spin, TICK};

/// A rank's streams, which are connected already.
type Mesh = Vec<Option<Socket>>;

fn await_ready(socket: &Socket, interest: Interest) {
    let source = (std::os::fd::AsFd::as_fd(socket), interest);
    assert!(poll([source], Duration::from_secs(30)).unwrap());
}

fn meshes(size: usize) -> Vec<Mesh> {
    let listener = Socket::listen(&Address::Tcp(([127, 0, 0, 1], 0).into())).unwrap();
    let address = Address::Tcp(listener.local_address().unwrap());
    let mut meshes: Vec<Mesh> = (0..size).map(|_| (0..size).map(|_| None).collect()).collect();
    for (a, b) in (0..size).flat_map(|a| (0..a).map(move |b| (a, b))) {
        await_ready(meshes[a][b].insert(Socket::connect(&address).unwrap()), Interest::Write);
        await_ready(&listener, Interest::Read);
        meshes[b][a] = Some(listener.accept().unwrap().0);
    }
    meshes
}

fn striping(extras: &Arc<Extras>, count: usize) -> Striping {
    Striping { extras: extras.clone(), dial: Box::new(|_, _| {}), routes: 1, count: Some(count) }
}

fn single(socket: Socket) -> Connection {
    Connection::open(Stream::new(socket), striping(&Arc::default(), 1))
}

fn pair() -> [Stream; 2] {
    let mut ends = meshes(2).into_iter().flatten().flatten().map(Stream::new);
    [(); 2].map(|()| ends.next().unwrap())
}

/// A sender and a receiver with `count` streams, and the extra ones of each, which hold `permit`.
fn striped(count: u32, permit: &Permit) -> ([Connection; 2], [Arc<Extras>; 2]) {
    let (extras, [sending, receiving]): ([Arc<Extras>; 2], _) = (Default::default(), pair());
    for id in 1..count {
        let [dialled, accepted] = pair();
        extras[0].add_dialled(id, 0, dialled, permit.clone());
        extras[1].add_accepted(id, permit.clone(), || Ok(accepted)).unwrap();
    }
    let open = |primary, extras| Connection::open(primary, striping(extras, count as usize));
    ([open(sending, &extras[0]), open(receiving, &extras[1])], extras)
}

fn tcp(rank: Rank, mut mesh: Mesh) -> Tcp {
    let rank_info = RankInfo { rank, size: mesh.len() };
    let connect = Box::new(move |peer: Rank| mesh[peer].take().map(single));
    let dialer = Dialer { connect, connected: EventFd::new().unwrap().into() };
    Tcp::new(
        rank_info,
        dialer,
        Tuning::default(),
        if rank == 0 { Spin::Network } else { Spin::Never },
    )
}

/// Ends a call once it has been told `max_reports` times who is missing.
struct Witness {
    max_reports: usize,
    missing: Vec<Rank>,
}

fn witness(max_reports: usize) -> Witness {
    Witness { max_reports, missing: Vec::new() }
}

impl Monitor for Witness {
    fn blocked(&mut self, peers: &[Rank]) -> Result<Duration> {
        self.missing = peers.to_vec();
        self.max_reports = self.max_reports.checked_sub(1).ok_or(Error::Interrupted)?;
        Ok(TICK)
    }

    fn resumed(&mut self) {}
}

fn sum(data: &mut [u8], run: impl FnOnce(&CollectiveArgs<'_>) -> Result<(), Exit>) -> Result<()> {
    let (reducer, data) = (Reducer::new(DType::U8, ReduceOp::Sum).ok(), Span::of_mut(data));
    let (inputs, outputs) = ([data.read_only()], [data]);
    let call = CollectiveArgs::internal(OpType::AllReduce, &inputs, &outputs);
    run(&CollectiveArgs { reducer, ..call }).map_err(|exit| match exit {
        Exit::Failed(error) => error,
        Exit::Mismatch(_) => panic!("the ranks agree"),
    })
}

#[test]
fn ranks_reduce_any_size_and_leave_as_soon_as_they_are_done() {
    for size in [1, 2, 5] {
        thread::scope(|scope| {
            for (rank, mesh) in meshes(size).into_iter().enumerate() {
                scope.spawn(move || {
                    let mut tcp = tcp(rank, mesh);
                    for len in [0, 1, 5000, 700_001, 11 << 20] {
                        let mut data: Vec<_> = (0..len).map(|i| (i % 251 + rank) as u8).collect();
                        sum(&mut data, |call| tcp.run(call, &mut witness(100_000))).unwrap();
                        let total = |i: usize| (i % 251 * size + size * (size - 1) / 2) as u8;
                        assert!(data.into_iter().eq((0..len).map(total)));
                    }
                });
            }
        });
    }
}

#[test]
fn a_team_leaves_the_other_ranks_out() {
    thread::scope(|scope| {
        for (rank, mesh) in meshes(4).into_iter().enumerate().filter(|(rank, _)| rank % 2 == 1) {
            scope.spawn(move || {
                let mut data = [rank as u8];
                let (mut tcp, position) = (tcp(rank, mesh), usize::from(rank == 1));
                sum(&mut data, |call| tcp.run_among(&[3, 1], position, call, &mut witness(1000)))
                    .unwrap();
                assert_eq!(data, [4]);
            });
        }
    });
}

#[test]
fn late_closed_and_unconnected_peers_are_all_reported_and_the_watch_decides() {
    let mut meshes = meshes(4);
    meshes[0][3] = None;
    drop(meshes.remove(2));
    let mut monitor = witness(3);
    let result = sum(&mut [1], |call| tcp(0, meshes.remove(0)).run(call, &mut monitor));
    assert_eq!((result, monitor.missing), (Err(Error::Interrupted), vec![1, 2, 3]));
}

#[test]
fn a_closed_stream_that_nobody_explains_ends_the_call() {
    let alone = meshes(2).swap_remove(0);
    let error = sum(&mut [1], |call| tcp(0, alone).run(call, &mut witness(1000)));
    assert!(error.unwrap_err().to_string().contains("connection"));
}

#[test]
fn bytes_that_are_no_frame_are_an_error_even_while_another_rank_is_late() {
    let piece = Piece { len: 100, ..Piece::default() }.encode();
    for (head, words) in [(&piece[..], "where a frame should begin"), (&[], "not ringlet's")] {
        let mut meshes = meshes(3);
        meshes[1][0].as_ref().unwrap().write_all(&[head, &[7; 100]].concat()).unwrap();
        let result = sum(&mut [1], |call| tcp(0, meshes.remove(0)).run(call, &mut witness(1000)));
        assert!(result.as_ref().unwrap_err().to_string().contains(words), "{result:?}");
    }
}

/// Sends `len` scattered bytes behind a head, and calls `meanwhile` between the steps.
fn transfer([sender, receiver]: &mut [Connection; 2], len: usize, mut meanwhile: impl FnMut()) {
    let message: Vec<_> = (0..48 + len).map(|index| (index % 251) as u8).collect();
    let mut received = vec![0; message.len()];
    let body = Concat::new(message[48..].chunks(300_001).map(Span::of));
    let into = Concat::new(received.chunks_mut(70_001).map(Span::of_mut));
    let (mut sent, mut unfilled) = (0, into.span());
    while !unfilled.is_empty() {
        if sent < message.len() {
            let rest = body.span().window(sent.saturating_sub(48), usize::MAX);
            sent += sender.send(&message[sent.min(48)..48], rest);
        }
        meanwhile();
        unfilled.take(receiver.receive(unfilled.window(0, 50_000)));
        assert!(!sender.has_ended() && !receiver.has_ended());
    }
    drop(into);
    assert!(received == message);
}

#[test]
fn a_connection_carries_scattered_bytes_in_order_and_falls_silent_at_its_end() {
    for count in [1, 2, 7] {
        let (mut ends, _) = striped(count, &Permit::default());
        for len in [9_000_000, 0, 128 << 10, 5, 700_001] {
            transfer(&mut ends, len, || {});
        }
        let [sender, mut receiver] = ends;
        drop(sender);
        await_ready(receiver.socket(Interest::Read).unwrap(), Interest::Read);
        assert_eq!(receiver.receive(Span::of_mut(&mut [0])), 0);
        assert!(receiver.has_ended() && receiver.cut_off().is_none());
        assert!(receiver.socket(Interest::Read).is_none());
        assert_eq!(receiver.send(b"late", Span::default()), 0);
    }
}

#[test]
fn closing_idle_streams_at_any_moment_loses_nothing_and_in_the_end_closes_all() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        let (permit, rarity) = (Permit::default(), random.u8(1..));
        let (mut ends, extras) = striped(6, &permit);
        let close_idle = || extras.iter().for_each(|end| end.close_idle(Duration::ZERO));
        transfer(&mut ends, 2_000_000, || {
            if random.u8(..rarity) == 0 {
                close_idle();
            }
        });
        let deadline = Deadline::after(Duration::from_secs(30));
        while Arc::strong_count(&permit) > 1 {
            assert!(!deadline.expired());
            close_idle();
            thread::sleep(Duration::from_millis(1));
        }
    }
}
