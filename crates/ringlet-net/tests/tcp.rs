//! The TCP driver over loopback, with a thread for each rank.
#![allow(clippy::unwrap_used)]

use std::io::Write;
use std::thread;
use std::time::Duration;

use ringlet_call::{
    CollectiveArgs, Collectives, Concat, DType, Exit, OpType, RankInfo, ReduceOp, Reducer, Span,
};
use ringlet_net::{Connection, Dialer, Tcp, Tuning};
use ringlet_sys::event::{EventFd, Interest, poll};
use ringlet_sys::socket::{Address, Socket};
use ringlet_work::{Error, Monitor, Rank, Result, Spin, TICK};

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

fn tcp(rank: Rank, mut mesh: Mesh) -> Tcp {
    let rank_info = RankInfo { rank, size: mesh.len() };
    let connect = Box::new(move |peer: Rank| mesh[peer].take().map(Connection::open));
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
    let mut meshes = meshes(3);
    meshes[1][0].as_ref().unwrap().write_all(&[7; 100]).unwrap();
    let error =
        sum(&mut [1], |call| tcp(0, meshes.remove(0)).run(call, &mut witness(1000))).unwrap_err();
    assert!(error.to_string().contains("where a frame should begin"), "{error}");
}

#[test]
fn a_connection_carries_scattered_bytes_in_order_and_falls_silent_at_its_end() {
    let mut ends = meshes(2).into_iter().flatten().flatten().map(Connection::open);
    let (mut sender, mut receiver) = (ends.next().unwrap(), ends.next().unwrap());
    let message: Vec<_> = (0..9_000_000).map(|index| (index % 251) as u8).collect();
    let mut received = vec![0; message.len()];
    let body = Concat::new(message[48..].chunks(30_001).map(Span::of));
    let into = Concat::new(received.chunks_mut(70_001).map(Span::of_mut));
    let (mut sent, mut unfilled) = (0, into.span());
    while !unfilled.is_empty() {
        if sent < message.len() {
            let rest = body.span().window(sent.saturating_sub(48), usize::MAX);
            sent += sender.send(&message[sent.min(48)..48], rest);
        }
        unfilled.take(receiver.receive(unfilled.window(0, 50_000)));
    }
    drop(into);
    assert!(received == message);

    drop(sender);
    await_ready(receiver.socket().unwrap(), Interest::Read);
    assert_eq!(receiver.receive(Span::of_mut(&mut [0])), 0);
    assert!(receiver.has_ended() && receiver.cut_off().is_none() && receiver.socket().is_none());
    assert_eq!(receiver.send(b"late", Span::default()), 0);
}
