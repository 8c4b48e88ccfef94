//! The TCP driver over loopback, with a thread for each rank.
#![allow(clippy::unwrap_used)]

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread;
use std::time::Duration;

use ringlet_call::{
    CollectiveArgs, Collectives, DType, Fingerprint, OpType, RankInfo, ReduceOp, Reducer, Span,
};
use ringlet_net::{Dialer, Tcp, Tuning};
use ringlet_work::fork::Guarded;
use ringlet_work::{Error, Monitor, Rank, Result, TICK};
use rustix::event::{EventfdFlags, eventfd};

/// Streams that are connected already.
struct Mesh {
    streams: Vec<Option<TcpStream>>,
    readiness: OwnedFd,
}

impl Dialer for Mesh {
    fn stream(&mut self, peer: Rank) -> Result<Option<Guarded<TcpStream>>> {
        Ok(self.streams[peer].take().map(|stream| {
            stream.set_nonblocking(true).unwrap();
            stream.set_nodelay(true).unwrap();
            Guarded::new(stream)
        }))
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }
}

fn meshes(size: usize) -> Vec<Mesh> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut meshes: Vec<_> = (0..size)
        .map(|_| Mesh {
            streams: (0..size).map(|_| None).collect(),
            readiness: eventfd(0, EventfdFlags::NONBLOCK).unwrap(),
        })
        .collect();
    for (a, b) in (0..size).flat_map(|a| (0..a).map(move |b| (a, b))) {
        meshes[a].streams[b] = Some(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        meshes[b].streams[a] = Some(listener.accept().unwrap().0);
    }
    meshes
}

fn tcp(rank: Rank, mesh: Mesh) -> Tcp {
    let rank_info = RankInfo { rank, size: mesh.streams.len() };
    Tcp::new(rank_info, Box::new(mesh), Tuning::default(), rank == 0)
}

/// Ends a call once it has been told `patience` times who is missing.
struct Witness {
    patience: usize,
    missing: Vec<Rank>,
}

fn witness(patience: usize) -> Witness {
    Witness { patience, missing: Vec::new() }
}

impl Monitor for Witness {
    fn blocked(&mut self, peers: &[Rank]) -> Result<Duration> {
        self.missing = peers.to_vec();
        self.patience = self.patience.checked_sub(1).ok_or(Error::Interrupted)?;
        Ok(TICK)
    }

    fn resumed(&mut self) {}
}

fn sum<'a>(data: &'a [Span<'a>]) -> CollectiveArgs<'a> {
    let reducer = Reducer::new(DType::U8, ReduceOp::Sum).ok();
    CollectiveArgs { reducer, ..CollectiveArgs::internal(OpType::AllReduce, data, data) }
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
                        let fingerprint =
                            tcp.run(&sum(&[Span::of(&mut data)]), &mut witness(100_000));
                        assert_eq!(fingerprint, Ok(Fingerprint::INTERNAL));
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
                tcp(rank, mesh)
                    .run_among(&[3, 1], &sum(&[Span::of(&mut data)]), &mut witness(1000))
                    .unwrap();
                assert_eq!(data, [4]);
            });
        }
    });
}

#[test]
fn late_closed_and_unconnected_peers_are_all_reported_and_the_watch_decides() {
    let mut meshes = meshes(4);
    meshes[0].streams[3] = None;
    drop(meshes.remove(2));
    let mut monitor = witness(3);
    let result = tcp(0, meshes.remove(0)).run(&sum(&[Span::of(&mut [1])]), &mut monitor);
    assert_eq!((result, monitor.missing), (Err(Error::Interrupted), vec![1, 2, 3]));
}

#[test]
fn a_closed_stream_that_nobody_explains_ends_the_call() {
    let alone = meshes(2).swap_remove(0);
    let error = tcp(0, alone).run(&sum(&[Span::of(&mut [1])]), &mut witness(1000));
    assert!(error.unwrap_err().to_string().contains("connection"));
}

#[test]
fn bytes_that_are_no_frame_are_an_error() {
    let mut meshes = meshes(2);
    meshes[1].streams[0].as_ref().unwrap().write_all(&[7; 100]).unwrap();
    let error =
        tcp(0, meshes.remove(0)).run(&sum(&[Span::of(&mut [1])]), &mut witness(1000)).unwrap_err();
    assert!(error.to_string().contains("where a frame should begin"), "{error}");
}
