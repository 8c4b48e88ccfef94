//! The ranks of one communicator, joined pairwise by abstract Unix sockets.
//!
//! As within one host under NCCL, a peer's death is not noticed: whoever needs it waits until
//! the communicator is stopped.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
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
    ConnectCollectives,
    /// From a rank that connects to send.
    ConnectSender,
    /// From a rank that connects to receive.
    ConnectReceiver,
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
    sockets: HashMap<usize, Mutex<UnixStream>>,
    mailbox: Arc<Mailbox>,
}

impl Link {
    /// Returns when all ranks have joined, however long that takes.
    pub(crate) fn join(name: &str, rank: usize, size: usize) -> io::Result<Self> {
        let address = |rank| SocketAddr::from_abstract_name(format!("{name}-{rank}"));
        let listener = UnixListener::bind_addr(&address(rank)?)?;
        let mut link = Self { rank, size, sockets: HashMap::new(), mailbox: Arc::default() };
        for lower in 0..rank {
            let mut socket = loop {
                match UnixStream::connect_addr(&address(lower)?) {
                    Ok(socket) => break socket,
                    Err(_) => thread::sleep(Duration::from_millis(1)),
                }
            };
            socket.write_all(&rank.to_ne_bytes())?;
            link.add(lower, socket)?;
        }
        for _ in rank + 1..size {
            let (mut socket, _) = listener.accept()?;
            link.add(read_number(&mut socket)?, socket)?;
        }
        Ok(link)
    }

    fn add(&mut self, peer: usize, socket: UnixStream) -> io::Result<()> {
        let (mailbox, incoming) = (self.mailbox.clone(), socket.try_clone()?);
        thread::spawn(move || mailbox.read_from(peer, incoming));
        self.sockets.insert(peer, Mutex::new(socket));
        Ok(())
    }

    pub(crate) fn post(&self, to: usize, channel: Channel, bytes: &[u8]) {
        let Some(socket) = self.sockets.get(&to) else {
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

    /// Waits until the link is stopped.
    pub(crate) fn hang<T>(&self) -> Option<T> {
        self.wait(|_| None)
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.mailbox.mail.lock().stopped
    }

    /// Ends every wait, now and later.
    pub(crate) fn stop(&self) {
        self.mailbox.mail.lock().stopped = true;
        self.mailbox.changed.notify_all();
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.sockets.values().for_each(|socket| drop(socket.lock().shutdown(Shutdown::Both)));
    }
}
