//! Runs the algorithms over TCP, on the caller's thread and with non-blocking sockets.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, BufReader, ErrorKind, IoSlice, Read};
use std::net::TcpStream;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use ringlet_call::{CollectiveArgs, Collectives, Fingerprint, RankInfo, Span};
use ringlet_work::fork::Guarded;
use ringlet_work::{Deadline, Error, Monitor, Rank, Result, TICK};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use smallvec::SmallVec;
use socket2::SockRef;

use crate::{Endpoint, Step, Task, Transport, Tuning};

/// How long to keep trying before sleeping: a few round trips within a data centre.
const SPIN: Duration = Duration::from_micros(200);

/// How long a closed stream waits for the [`Monitor`] to learn why. A peer that gave up because of
/// another rank's fault closes its streams too, and must not get the blame.
const GRACE: Duration = Duration::from_secs(5);

/// Lets a header and a short payload come in one read. Longer reads bypass the buffer.
const READ_AHEAD: usize = 4096;

/// Makes one group's connections, when they are first needed.
pub trait Dialer: Send {
    /// The authenticated non-blocking stream to `peer`, with `TCP_NODELAY` set, once it is ready.
    /// The first call starts connecting, and both ends ask. Each stream is returned once.
    fn stream(&mut self, peer: Rank) -> Result<Option<Guarded<TcpStream>>>;

    /// An eventfd that is readable when [`Dialer::stream`] may have news. `stream` drains it.
    fn readiness(&self) -> BorrowedFd<'_>;
}

/// A group's streams, and the collectives over them.
///
/// As a [`Collectives`] it takes every rank of the group for a host.
pub struct Tcp {
    rank_info: RankInfo,
    spins: bool,
    host: Endpoint,
    streams: RefCell<Streams>,
}

struct Streams {
    dialer: Box<dyn Dialer>,
    open: BTreeMap<Rank, Stream>,
}

struct Stream {
    reader: BufReader<Socket>,
    /// Why the stream ended, and when to stop waiting for a better explanation.
    closed: Option<(String, Deadline)>,
}

struct Socket(Guarded<TcpStream>);

impl Read for Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into)
    }
}

impl Tcp {
    /// `spins` says whether this rank has a core to itself, and so may spin before it sleeps.
    pub fn new(rank_info: RankInfo, dialer: Box<dyn Dialer>, tuning: Tuning, spins: bool) -> Self {
        let streams = RefCell::new(Streams { dialer, open: BTreeMap::new() });
        Self { rank_info, spins, host: Endpoint::new(tuning), streams }
    }

    /// Like [`Collectives::run`] among `cross_ranks` alone, which holds this rank. The collective's root and
    /// parts go by position in `cross_ranks`.
    pub fn run_among(
        &mut self,
        cross_ranks: &[Rank],
        collective: &CollectiveArgs<'_>,
        monitor: &mut dyn Monitor,
    ) -> Result<Fingerprint> {
        let position = cross_ranks.iter().position(|&rank| rank == self.rank_info.rank);
        let rank = position.ok_or_else(|| Error::System("a rank is not in its team".into()))?;
        let driver = Driver::new(self, Some(cross_ranks));
        driver.drive(
            self.host.start(&driver, RankInfo { rank, size: cross_ranks.len() }, collective),
            monitor,
        )
    }

    /// Sends `sends[peer]` to each rank and fills `receives[peer]` from it. The ranks must have
    /// agreed on the lengths. Empty parts need no connection.
    pub fn swap(
        &mut self,
        sends: &[Span<'_>],
        receives: &[Span<'_>],
        monitor: &mut dyn Monitor,
    ) -> Result<()> {
        let driver = Driver::new(self, None);
        driver.drive(self.host.start_swap(&driver, self.rank_info, sends, receives), monitor)
    }
}

impl Collectives for Tcp {
    fn run(
        &mut self,
        collective: &CollectiveArgs<'_>,
        monitor: &mut dyn Monitor,
    ) -> Result<Fingerprint> {
        let driver = Driver::new(self, None);
        driver.drive(self.host.start(&driver, self.rank_info, collective), monitor)
    }
}

/// Steps one task, and waits between steps for what it could not move.
struct Driver<'a> {
    tcp: &'a Tcp,
    cross_ranks: Option<&'a [Rank]>,
    /// What the last step tried in vain.
    wants: RefCell<SmallVec<[(Rank, PollFlags); 8]>>,
    /// Whether the last step got anywhere.
    moved: Cell<bool>,
}

impl<'a> Driver<'a> {
    fn new(tcp: &'a Tcp, cross_ranks: Option<&'a [Rank]>) -> Self {
        Self { tcp, cross_ranks, wants: RefCell::default(), moved: Cell::new(false) }
    }

    fn drive<T>(&self, mut task: Task<'_, T>, monitor: &mut dyn Monitor) -> Result<T> {
        let mut last_moved = Instant::now();
        let mut last_report = last_moved;
        let mut blocked = false;
        loop {
            self.wants.borrow_mut().clear();
            let step = task.step()?;
            let moved = self.moved.take() || !matches!(step, Step::Stuck);
            if moved && std::mem::take(&mut blocked) {
                monitor.resumed();
            }
            if let Step::Done(value) = step {
                return Ok(value);
            }
            let now = Instant::now();
            if moved {
                last_moved = now;
            }
            if moved && now - last_report > TICK {
                // A long transfer that never has to wait must still hear of an abort.
                monitor.blocked(&[])?;
                monitor.resumed();
                last_report = now;
            }
            if matches!(step, Step::Stuck) && !self.spin(last_moved)? {
                let max_sleep = self.report(monitor, now - last_moved)?;
                (blocked, last_report) = (true, now);
                self.wait(max_sleep)?;
            }
        }
    }

    /// Whether something became ready soon after `since`. Asking `poll` leaves the sockets' locks
    /// to the kernel, which needs them to deliver.
    fn spin(&self, since: Instant) -> Result<bool> {
        while self.tcp.spins && since.elapsed() < SPIN {
            if self.wait(Duration::ZERO)? {
                return Ok(true);
            }
            // A wake-up through a socket tends to put its two ends on one core.
            std::thread::yield_now();
        }
        Ok(false)
    }

    /// Tells the monitor who is missing. Returns how long to sleep.
    fn report(&self, monitor: &mut dyn Monitor, stuck_for: Duration) -> Result<Duration> {
        let mut peers: SmallVec<[Rank; 8]> =
            self.wants.borrow().iter().map(|want| want.0).collect();
        peers.sort_unstable();
        peers.dedup();
        let max_sleep = monitor.blocked(&peers)?;
        let streams = self.tcp.streams.borrow();
        for &peer in &peers {
            match streams.open.get(&peer).and_then(|stream| stream.closed.as_ref()) {
                Some((how, grace)) if grace.expired() => {
                    return Err(monitor.disconnected(peer, how));
                }
                _ => {}
            }
        }
        // Asking for one stream may have drained the news of another, so look again soon.
        let dialing = peers.iter().any(|peer| !streams.open.contains_key(peer));
        Ok(max_sleep.min(TICK).min(if dialing { stuck_for.max(SPIN) } else { TICK }))
    }

    /// Whether something that the task wants became ready within `max_sleep`.
    fn wait(&self, max_sleep: Duration) -> Result<bool> {
        let streams = self.tcp.streams.borrow();
        let mut ready = SmallVec::<[PollFd<'_>; 8]>::new();
        for (peer, flags) in self.wants.borrow().iter() {
            match streams.open.get(peer) {
                None => {
                    ready.push(PollFd::from_borrowed_fd(streams.dialer.readiness(), PollFlags::IN))
                }
                Some(Stream { closed: Some(_), .. }) => {}
                Some(stream) => ready.push(PollFd::new(&stream.reader.get_ref().0, *flags)),
            }
        }
        let max_sleep = Timespec { tv_sec: 0, tv_nsec: max_sleep.subsec_nanos().into() };
        match poll(&mut ready, Some(&max_sleep)) {
            Ok(count) => Ok(count > 0),
            Err(Errno::INTR) => Ok(false),
            Err(cause) => Err(Error::system("wait for the network", cause)),
        }
    }

    /// Tries `transfer` on the stream to `peer`, and notes the want if nothing moves.
    fn attempt(
        &self,
        peer: usize,
        flags: PollFlags,
        mut transfer: impl FnMut(&mut BufReader<Socket>) -> io::Result<usize>,
    ) -> Result<usize> {
        let peer = self.cross_ranks.map_or(peer, |cross_ranks| cross_ranks[peer]);
        let mut streams = self.tcp.streams.borrow_mut();
        if !streams.open.contains_key(&peer)
            && let Some(socket) = streams.dialer.stream(peer)?
        {
            let reader = BufReader::with_capacity(READ_AHEAD, Socket(socket));
            streams.open.insert(peer, Stream { reader, closed: None });
        }
        if let Some(stream) = streams.open.get_mut(&peer).filter(|stream| stream.closed.is_none()) {
            let how = match transfer(&mut stream.reader) {
                Ok(0) => Some("it closed its connection".to_owned()),
                Ok(moved) => {
                    self.moved.set(true);
                    return Ok(moved);
                }
                Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    None
                }
                Err(cause) => Some(format!("its connection failed: {cause}")),
            };
            stream.closed = how.map(|how| (how, Deadline::after(GRACE)));
        }
        self.wants.borrow_mut().push((peer, flags));
        Ok(0)
    }
}

impl Transport for Driver<'_> {
    fn send(&self, peer: usize, bytes: &[IoSlice<'_>]) -> Result<usize> {
        // A host program may not ignore SIGPIPE.
        let no_signal = rustix::net::SendFlags::NOSIGNAL.bits() as i32;
        self.attempt(peer, PollFlags::OUT, |reader| {
            SockRef::from(&reader.get_ref().0).send_vectored_with_flags(bytes, no_signal)
        })
    }

    fn receive(&self, peer: usize, into: &mut [u8]) -> Result<usize> {
        self.attempt(peer, PollFlags::IN, |reader| reader.read(into))
    }
}
