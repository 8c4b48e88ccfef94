//! The server: one thread that moves bytes between sockets and the [`Machine`].

mod connection;
mod event_loop;
mod listeners;

use std::io;
use std::thread::{self, JoinHandle};

use mio::Waker;
use ringlet_work::{fork, units};

pub use listeners::Listeners;

use crate::error::{Error, Result};
use crate::machine::Machine;
use crate::token::Token;
use event_loop::EventLoop;

/// What a server holds, and for whom.
#[derive(Clone, Debug)]
pub struct ServerOptions {
    /// The most that keys, values and queues may take up together.
    pub max_bytes: usize,
    /// If set, only clients that hold it are admitted.
    pub token: Option<Token>,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self { max_bytes: 4 << 30, token: None }
    }
}

impl ServerOptions {
    /// Reads `RINGLET_STORE_TOKEN`, and `RINGLET_STORE_MAX_BYTES` unless `max_bytes` is given.
    pub fn from_env(max_bytes: Option<&str>) -> Result<Self> {
        const VARIABLE: &str = "RINGLET_STORE_MAX_BYTES";
        let mut options = Self { token: Token::from_env(), ..Self::default() };
        let (name, text) = match (max_bytes, std::env::var_os(VARIABLE)) {
            (Some(text), _) => ("the store's size limit", text.to_owned()),
            (None, Some(text)) if !text.is_empty() => (VARIABLE, text.to_string_lossy().into()),
            (None, _) => return Ok(options),
        };
        options.max_bytes =
            units::parse_size(&text).map_err(|allowed| Error::Setting { name, text, allowed })?;
        Ok(options)
    }
}

/// A running server. Dropping it sends the replies that are due, and closes every socket.
#[derive(Debug)]
pub struct Server {
    port: u16,
    stop: Waker,
    thread: Option<JoinHandle<()>>,
    generation: u64,
}

impl Server {
    /// Starts serving on a thread of its own.
    pub fn start(listeners: Listeners, options: ServerOptions) -> Result<Self> {
        let address = listeners.address.clone();
        Self::spawn(listeners, options).map_err(|source| Error::Listen { address, source })
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// False once its thread has failed, and in a forked child.
    pub fn is_running(&self) -> bool {
        self.generation == fork::generation()
            && self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    fn spawn(listeners: Listeners, options: ServerOptions) -> io::Result<Self> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).map_err(|error| io::Error::other(error.to_string()))?;
        let machine = Machine::new(options.max_bytes, options.token, &seed);
        let port = listeners.port;
        let (event_loop, stop) = EventLoop::new(listeners, machine)?;
        let thread =
            thread::Builder::new().name("ringlet-store".into()).spawn(|| event_loop.run())?;
        Ok(Self { port, stop, thread: Some(thread), generation: fork::generation() })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.generation != fork::generation() {
            // The thread stayed with the parent, which goes on serving.
            return std::mem::forget(thread);
        }
        if self.stop.wake().is_ok() {
            // If the thread panicked, it has said so already.
            let _ = thread.join();
        }
    }
}
