//! The ranks of one communicator, joined pairwise by abstract Unix sockets.
//!
//! As within one host under NCCL, a peer's death is not noticed: whoever needs it waits until
//! the communicator is stopped.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// Messages from one rank keep their order within a channel.
#[derive(Clone, Copy)]
pub(crate) enum Channel {
    Collective,
    Message,
    /// The receiver has taken a message.
    Receipt,
    /// What ranks tell each other as they make or split a communicator.
    Bootstrap,
    ConnectRing,
    ConnectTree,
    /// From a rank that connects to send.
    ConnectSender,
    /// From a rank that connects to receive.
    ConnectReceiver,
    /// The peer has freed its communicator, or its process has ended.
    Closed,
}

/// What has arrived, by sender and channel.
#[derive(Default)]
pub(crate) struct Mail {
    queues: HashMap<(usize, u8), VecDeque<Vec<u8>>>,
    stopped: bool,
}

impl Mail {
    pub(crate) fn take(&mut self, from: usize, channel: Channel) -> Option<Vec<u8>> {
        self.queues.get_mut(&(from, channel as u8))?.pop_front()
    }
}

#[derive(Default)]
struct Mailbox {
    mail: Mutex<Mail>,
    changed: Condvar,
}

impl Mailbox {
    fn deliver(&self, from: usize, channel: u8, bytes: Vec<u8>) {
        self.mail.lock().queues.entry((from, channel)).or_default().push_back(bytes);
        self.changed.notify_all();
    }

    fn read_from(&self, from: usize, mut socket: UnixStream) -> io::Result<()> {
        loop {
            let (channel, len) = (read_number(&mut socket)?, read_number(&mut socket)?);
            let mut bytes = vec![0; len];
            socket.read_exact(&mut bytes)?;
            self.deliver(from, channel as u8, bytes);
        }
    }
}

fn read_number(socket: &mut UnixStream) -> io::Result<usize> {
    let mut bytes = [0; 8];
    socket.read_exact(&mut bytes).map(|()| usize::from_ne_bytes(bytes))
}

pub(crate) struct Link {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    sockets: OnceLock<HashMap<usize, Mutex<UnixStream>>>,
    mailbox: Arc<Mailbox>,
}

impl Link {
    pub(crate) fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, sockets: OnceLock::new(), mailbox: Arc::default() }
    }

    /// Returns when all ranks have joined, however long that takes, or the link is stopped.
    pub(crate) fn join(&self, name: &str) -> io::Result<()> {
        let address = |rank| SocketAddr::from_abstract_name(format!("{name}-{rank}"));
        let listener = UnixListener::bind_addr(&address(self.rank)?)?;
        listener.set_nonblocking(true)?;
        let mut sockets = HashMap::new();
        for lower in 0..self.rank {
            let mut socket = self.retry(|| UnixStream::connect_addr(&address(lower)?))?;
            socket.write_all(&self.rank.to_ne_bytes())?;
            sockets.insert(lower, self.listen(lower, socket)?);
        }
        for _ in self.rank + 1..self.size {
            let (mut socket, _) = self.retry(|| listener.accept())?;
            let higher = read_number(&mut socket)?;
            sockets.insert(higher, self.listen(higher, socket)?);
        }
        self.sockets.get_or_init(|| sockets);
        Ok(())
    }

    fn retry<T>(&self, attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
        loop {
            match attempt() {
                Err(_) if !self.is_stopped() => thread::sleep(Duration::from_millis(1)),
                outcome => return outcome,
            }
        }
    }

    fn listen(&self, peer: usize, socket: UnixStream) -> io::Result<Mutex<UnixStream>> {
        let (mailbox, incoming) = (self.mailbox.clone(), socket.try_clone()?);
        thread::spawn(move || {
            let _ = mailbox.read_from(peer, incoming);
            mailbox.deliver(peer, Channel::Closed as u8, Vec::new());
        });
        Ok(Mutex::new(socket))
    }

    pub(crate) fn post(&self, to: usize, channel: Channel, bytes: &[u8]) {
        let Some(socket) = self.sockets.get().and_then(|sockets| sockets.get(&to)) else {
            return self.mailbox.deliver(to, channel as u8, bytes.to_vec());
        };
        let frame = [&(channel as usize).to_ne_bytes(), &bytes.len().to_ne_bytes(), bytes].concat();
        // Writing to a dead peer fails, and is as silent as the rest.
        let _ = socket.lock().write_all(&frame);
    }

    /// Waits until `ready` finds what it wants. `None` means that the link was stopped.
    pub(crate) fn wait<T>(&self, mut ready: impl FnMut(&mut Mail) -> Option<T>) -> Option<T> {
        let mut mail = self.mailbox.mail.lock();
        while !mail.stopped {
            if let Some(found) = ready(&mut mail) {
                return Some(found);
            }
            self.mailbox.changed.wait(&mut mail);
        }
        None
    }

    pub(crate) fn receive(&self, from: usize, channel: Channel) -> Option<Vec<u8>> {
        self.wait(|mail| mail.take(from, channel))
    }

    /// What each rank passes.
    pub(crate) fn all_gather(&self, channel: Channel, bytes: &[u8]) -> Option<Vec<Vec<u8>>> {
        (0..self.size).for_each(|rank| self.post(rank, channel, bytes));
        (0..self.size).map(|rank| self.receive(rank, channel)).collect()
    }

    /// Waits until the link is stopped.
    pub(crate) fn hang<T>(&self) -> Option<T> {
        self.wait(|_| None)
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.mailbox.mail.lock().stopped
    }

    /// While it is stopped, every wait ends.
    pub(crate) fn set_stopped(&self, stopped: bool) {
        self.mailbox.mail.lock().stopped = stopped;
        self.mailbox.changed.notify_all();
    }

    pub(crate) fn close(&self, how: Shutdown) {
        let sockets = self.sockets.get().into_iter().flat_map(HashMap::values);
        sockets.for_each(|socket| drop(socket.lock().shutdown(how)));
    }
}
