//! The server: one thread that moves bytes between sockets and the [`Machine`].

mod connection;
mod event_loop;
mod listeners;

use std::io;
use std::thread::{self, JoinHandle};

use mio::Waker;
use ringlet_sys::fork;
use ringlet_work::handshake::Secret;
use ringlet_work::setting;

pub use listeners::Listeners;

use crate::machine::Machine;
use crate::tls::Tls;
use event_loop::EventLoop;

/// What a server holds, and for whom.
#[derive(Clone, Debug)]
pub struct ServerOptions {
    /// The most that keys, values and queues may take up together.
    pub max_bytes: usize,
    /// If set, only clients that hold it are admitted.
    pub token: Option<Secret>,
    /// If set, only clients with a certificate that it trusts are admitted.
    pub tls: Option<Tls>,
}

impl ServerOptions {
    /// Reads `RINGLET_STORE_TOKEN`, and `RINGLET_STORE_MAX_BYTES` unless `max_bytes` is given.
    pub fn from_env(max_bytes: Option<&str>, tls: Option<Tls>) -> ringlet_work::Result<Self> {
        let max_bytes = match max_bytes {
            Some(text) => setting::parse("the store's size limit", text, setting::size)?,
            None => setting::variable("RINGLET_STORE_MAX_BYTES", setting::size)?.unwrap_or(4 << 30),
        };
        Ok(Self { max_bytes, token: crate::token_from_env(), tls })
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
    pub fn start(listeners: Listeners, options: ServerOptions) -> io::Result<Self> {
        let machine = Machine::new(options.max_bytes, options.token, &ringlet_sys::random()?);
        let port = listeners.port;
        let (event_loop, stop) = EventLoop::new(listeners, options.tls, machine)?;
        let thread =
            thread::Builder::new().name("ringlet-store".into()).spawn(|| event_loop.run())?;
        Ok(Self { port, stop, thread: Some(thread), generation: fork::generation() })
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
