//! A rank's presence among its peers, shared by its groups.
//!
//! The node knows where every peer is, holds a control link to those that it has had something to
//! say to, and hears of their deaths and faults. It is not a static: threads as ranks each have
//! their own, and these call each other's [`Registry`] directly.

mod bootstrap;
mod commands;
mod connector;
mod dial;
mod directory;
#[cfg(fuzzing)]
pub mod fuzzing;
mod gossip;
mod group_state;
mod handshake;
mod link;
mod machine;
mod message;
mod registry;
mod rendezvous;
mod send_queue;
mod service;
mod store_keys;

use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_work::{Deadline, Error, Interrupt, Result, UNINTERRUPTED, Work};

pub(crate) use self::bootstrap::JoinRequest;
use self::commands::{Command, Commands};
pub(crate) use self::connector::{Channel, Connector, Endpoint};
use self::directory::{Directory, Entry, random};
pub(crate) use self::directory::{Peer, Token};
pub(crate) use self::group_state::{GroupData, GroupState, Incoming, Stall};
pub(crate) use self::handshake::Purpose;
use self::machine::Cores;
pub use self::machine::usable_cores;
pub(crate) use self::message::{Fault, Message, Report, Stragglers};
use self::registry::Channel as Way;
pub(crate) use self::registry::{Loss, Registry};
use self::service::Service;
pub use self::store_keys::{KeyValueStore, RENDEZVOUS_KEY};

/// The version of all that ranks say to each other: in the store, on sockets and in memory.
const PROTOCOL: u16 = 1;

/// Names a group among those of a node, alike on all its members.
pub(crate) type GroupId = u64;

struct Lifecycle {
    open_groups: usize,
    service: Option<JoinHandle<()>>,
}

pub(crate) struct Node {
    registry: Arc<Registry>,
    lifecycle: Mutex<Lifecycle>,
}

impl Deref for Node {
    type Target = Registry;

    fn deref(&self) -> &Registry {
        &self.registry
    }
}

impl Node {
    /// Meets the other processes of a job.
    pub(crate) fn join(request: &JoinRequest<'_>, interrupt: Interrupt<'_>) -> Result<Arc<Self>> {
        let (directory, listeners) = bootstrap::meet(request, interrupt)?;
        let start = || {
            let poll = mio::Poll::new()?;
            let commands = Arc::new(Commands::new(&poll)?);
            let channel = Way::Sockets(commands.clone());
            let registry = Arc::new(Registry::new(request.rank, Arc::new(directory), channel));
            let timeout = request.settings.host_timeout;
            let service = Service::new(registry.clone(), commands, poll, listeners, timeout)?;
            let thread = std::thread::Builder::new().name("ringlet-node".into());
            Ok(Self::new(registry, Some(thread.spawn(|| service.run())?)))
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
        let registry =
            |me| Arc::new(Registry::new(me, directory.clone(), Way::Threads(all.clone())));
        let registries: Vec<_> = (0..size).map(registry).collect();
        all.get_or_init(|| registries.iter().map(Arc::downgrade).collect());
        Ok(registries.into_iter().map(|registry| Self::new(registry, None)).collect())
    }

    fn new(registry: Arc<Registry>, service: Option<JoinHandle<()>>) -> Arc<Self> {
        Arc::new(Self { registry, lifecycle: Mutex::new(Lifecycle { open_groups: 0, service }) })
    }

    /// Waits, for at most `limit`, until what was sent so far would survive this process.
    pub(crate) fn flush(&self, limit: Duration) {
        self.start_flush(None).wait(Deadline::after(limit), UNINTERRUPTED);
    }

    /// Ends once what was sent so far, to one peer or to all, would survive this process.
    pub(crate) fn start_flush(&self, peer: Option<Peer>) -> Arc<Work> {
        let flushed = Arc::new(Work::default());
        match &self.channel {
            Way::Sockets(commands) => commands.push(Command::Flush(peer, flushed.clone())),
            Way::Threads(_) => _ = flushed.finish(Ok(())),
        }
        flushed
    }

    pub(crate) fn group_opened(&self) {
        self.lifecycle.lock().open_groups += 1;
    }

    /// The node stops with its last group.
    pub(crate) fn group_closed(&self) {
        let service = {
            let mut lifecycle = self.lifecycle.lock();
            lifecycle.open_groups -= 1;
            if lifecycle.open_groups > 0 {
                return;
            }
            lifecycle.service.take()
        };
        self.retire();
        if let (Some(service), Way::Sockets(commands)) = (service, &self.channel) {
            self.flush(Duration::from_secs(1));
            commands.push(Command::Stop);
            let _ = service.join();
        }
    }
}
