//! A rank's presence among its peers, shared by its groups.
//!
//! The node knows where every peer is, holds a control link to those that it has had something to
//! say to, and hears of their deaths and faults. It is not a static: threads as ranks each have
//! their own, and these call each other's [`Hub`] directly.

mod board;
mod bootstrap;
mod commands;
mod desk;
mod dial;
mod directory;
#[cfg(fuzzing)]
pub mod fuzzing;
mod handshake;
mod hub;
mod link;
mod machine;
mod meeting;
mod message;
mod news;
mod route;
mod service;

use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_work::{Deadline, Error, Interrupt, Result, UNINTERRUPTED, Work};

pub use self::board::{BOARD_KEY, Rendezvous};
pub(crate) use self::bootstrap::Invitation;
use self::commands::{Command, Commands};
pub(crate) use self::desk::{Desk, Lane, Papers, Stall};
use self::directory::{Directory, Entry, random};
pub(crate) use self::directory::{Peer, Token};
pub(crate) use self::handshake::Purpose;
use self::hub::Carrier;
pub(crate) use self::hub::{Fate, Hub};
use self::machine::Cores;
pub use self::machine::usable_cores;
pub(crate) use self::message::{Fault, Laggards, Message, Report};
use self::service::Service;

/// The version of all that ranks say to each other: in the store, on sockets and in memory.
const PROTOCOL: u16 = 1;

/// Names a group among those of a node, alike on all its members.
pub(crate) type GroupId = u64;

struct Life {
    open_groups: usize,
    service: Option<JoinHandle<()>>,
}

pub(crate) struct Node {
    hub: Arc<Hub>,
    life: Mutex<Life>,
}

impl Deref for Node {
    type Target = Hub;

    fn deref(&self) -> &Hub {
        &self.hub
    }
}

impl Node {
    /// Meets the other processes of a job.
    pub(crate) fn join(invitation: &Invitation<'_>, interrupt: Interrupt<'_>) -> Result<Arc<Self>> {
        let (directory, listeners) = bootstrap::meet(invitation, interrupt)?;
        let start = || {
            let poll = mio::Poll::new()?;
            let commands = Arc::new(Commands::new(&poll)?);
            let carrier = Carrier::Sockets(commands.clone());
            let hub = Arc::new(Hub::new(invitation.rank, Arc::new(directory), carrier));
            let timeout = invitation.settings.host_timeout;
            let service = Service::new(hub.clone(), commands, poll, listeners, timeout)?;
            let thread = std::thread::Builder::new().name("ringlet-node".into());
            Ok(Self::new(hub, Some(thread.spawn(|| service.run())?)))
        };
        start().map_err(|cause: std::io::Error| Error::system("start the service thread", cause))
    }

    /// A node for each of `size` threads. They use no socket and no thread of their own.
    pub(crate) fn for_threads(size: usize) -> Result<Vec<Arc<Self>>> {
        let entry = |_| Ok(Entry { token: Token(random()?), host: 0, address: None });
        let entries = (0..size).map(entry).collect::<std::io::Result<_>>();
        let entries = entries.map_err(|cause| Error::system("draw a random number", cause))?;
        let spin = Cores::spin_for(std::iter::repeat_n(&Cores::of_this_process(), size));
        let directory = Arc::new(Directory { secret: [0; 32], entries, spin });
        let all = Arc::new(OnceLock::new());
        let hub = |me| Arc::new(Hub::new(me, directory.clone(), Carrier::Threads(all.clone())));
        let hubs: Vec<_> = (0..size).map(hub).collect();
        all.get_or_init(|| hubs.iter().map(Arc::downgrade).collect());
        Ok(hubs.into_iter().map(|hub| Self::new(hub, None)).collect())
    }

    fn new(hub: Arc<Hub>, service: Option<JoinHandle<()>>) -> Arc<Self> {
        Arc::new(Self { hub, life: Mutex::new(Life { open_groups: 0, service }) })
    }

    /// Waits, for at most `limit`, until what was sent so far would survive this process.
    pub(crate) fn flush(&self, limit: Duration) {
        self.start_flush(None).wait(Deadline::after(limit), UNINTERRUPTED);
    }

    /// Ends once what was sent so far, to one peer or to all, would survive this process.
    pub(crate) fn start_flush(&self, peer: Option<Peer>) -> Arc<Work> {
        let flushed = Arc::new(Work::default());
        match &self.carrier {
            Carrier::Sockets(commands) => commands.push(Command::Flush(peer, flushed.clone())),
            Carrier::Threads(_) => _ = flushed.finish(Ok(())),
        }
        flushed
    }

    pub(crate) fn group_opened(&self) {
        self.life.lock().open_groups += 1;
    }

    /// The node stops with its last group.
    pub(crate) fn group_closed(&self) {
        let service = {
            let mut life = self.life.lock();
            life.open_groups -= 1;
            if life.open_groups > 0 {
                return;
            }
            life.service.take()
        };
        self.retire();
        if let (Some(service), Carrier::Sockets(commands)) = (service, &self.carrier) {
            self.flush(Duration::from_secs(1));
            commands.push(Command::Stop);
            let _ = service.join();
        }
    }
}
