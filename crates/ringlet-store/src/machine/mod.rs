//! The server as a state machine: bytes in, bytes out, and no socket, clock or thread.
//!
//! The driver calls [`Machine::receive`] with what a client sent, and then sends the outboxes of
//! that client and of those that [`Machine::next_woken`] names.
//!
//! Memory is bounded by the limit on what is stored, in which each value counts with its key and
//! 128 bytes. The keys of pending waits may take as much again, and requests that are still
//! arriving twice as much, beyond 1 MiB each.

mod admit;
mod apply;
mod session;
mod table;
mod waits;

use std::collections::VecDeque;

use ringlet_work::handshake::{Refusal, Secret};

use crate::protocol::{Decoded, Dialect, Key, Malformed, Request, SendQueue};
use crate::tls::TlsFailure;
use admit::Stage;
use session::Session;
use table::Table;
use waits::Waits;

/// A client with this much unsent is not read from, so it cannot fill the server's memory.
const OUTBOX_BYTES: usize = 256 << 10;
/// What a request may hold before its client is admitted.
const STRANGER_ROOM: usize = 64;
/// What a request may hold however full the server is, so that reads and deletes still work.
const LEAST_ROOM: usize = 1 << 20;

/// Long values are shared with the table, so that many readers of one cost no memory.
pub type Replies = SendQueue<table::Value, 256>;

/// Names an open connection. The numbers are small, and are used again after a close.
pub type ClientId = usize;

/// Why a connection must be closed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Violation {
    #[error("it sent {0}")]
    Malformed(#[from] Malformed),
    #[error("it did not open as a store's client does")]
    NotValidated,
    #[error("it did not prove that it holds RINGLET_STORE_TOKEN, which torch's client cannot do")]
    NoToken,
    #[error("it did not prove that it holds the server's RINGLET_STORE_TOKEN: {0}")]
    Handshake(#[from] Refusal),
    #[error("{0}")]
    Tls(TlsFailure),
    #[error("it sent {0}")]
    OutOfTurn(&'static str),
    #[error("torch's client cannot be sent an error, and the store refused {0}")]
    Refused(String),
}

/// A store and its connections.
#[derive(Debug)]
pub struct Machine {
    token: Option<Secret>,
    seed: Secret,
    greetings: u64,
    table: Table,
    waits: Waits,
    sessions: Vec<Session>,
    vacant: Vec<ClientId>,
    woken: VecDeque<ClientId>,
    /// The bytes held by all unfinished requests.
    arriving: usize,
}

impl Machine {
    /// An empty store of at most `max_bytes`. `seed` must be random and secret.
    pub fn new(max_bytes: usize, token: Option<Secret>, seed: &[u8; 32]) -> Self {
        Self {
            token,
            seed: Secret::new(seed, b"store nonces"),
            greetings: 0,
            table: Table::new(max_bytes),
            waits: Waits::default(),
            sessions: Vec::new(),
            vacant: Vec::new(),
            woken: VecDeque::new(),
            arriving: 0,
        }
    }

    /// Takes note of a new connection.
    pub fn open(&mut self) -> ClientId {
        self.vacant.pop().unwrap_or_else(|| {
            self.sessions.push(Session::default());
            self.sessions.len() - 1
        })
    }

    /// Forgets an open connection, with its wait and any unfinished request. This may wake another.
    pub fn close(&mut self, client: ClientId) {
        self.waits.cancel(client);
        self.pass_turn_on(client, None);
        self.arriving -= self.sessions[client].decoder.held();
        self.sessions[client] = Session::default();
        self.vacant.push(client);
    }

    /// Whether the client has finished its handshake.
    pub fn is_admitted(&self, client: ClientId) -> bool {
        matches!(self.sessions[client].stage, Stage::Admitted)
    }

    /// Whether the client has read enough of its replies to be heard again.
    pub fn is_listening_to(&self, client: ClientId) -> bool {
        self.sessions[client].send_queue.len() < OUTBOX_BYTES
    }

    /// Consumes `input` for as long as [`Self::is_listening_to`] holds. After an error the
    /// driver sends what it can of the outbox, and closes.
    pub fn receive(&mut self, client: ClientId, input: &mut &[u8]) -> Result<(), Violation> {
        while !input.is_empty() && self.is_listening_to(client) {
            if self.shake_hands(client, input)? {
                continue;
            }
            let decoded = self.decode(client, input);
            let (request, dropped) = match decoded.map_err(|it| self.turn_away(client, it))? {
                Some(Decoded::Whole(request)) => (request, None),
                Some(Decoded::Dropped(request, key)) => (request, Some(key)),
                None => continue,
            };
            if let Some(request) = self.admit(client, request)? {
                self.answer(client, request, dropped)?;
            }
        }
        Ok(())
    }

    /// What the client has yet to be sent.
    pub fn send_queue(&mut self, client: ClientId) -> &mut Replies {
        &mut self.sessions[client].send_queue
    }

    /// A client whose wait has ended. It may have been closed since.
    pub fn next_woken(&mut self) -> Option<ClientId> {
        self.woken.pop_front()
    }

    fn decode(
        &mut self,
        client: ClientId,
        input: &mut &[u8],
    ) -> Result<Option<Decoded>, Malformed> {
        let admitted = self.is_admitted(client);
        let decoder = &mut self.sessions[client].decoder;
        let others = self.arriving - decoder.held();
        // Twice the limit, since a COMPARE_SET carries two values and stores one.
        let shared = self.table.limit().saturating_mul(2).saturating_sub(others);
        let room = if admitted { shared.max(LEAST_ROOM) } else { STRANGER_ROOM };
        let decoded = decoder.decode(input, room);
        self.arriving = others + decoder.held();
        decoded
    }

    /// Carries out a request unless it was `dropped`, and tells the client of a refusal as best it can.
    fn answer(
        &mut self,
        client: ClientId,
        request: Request,
        dropped: Option<Key>,
    ) -> Result<(), Violation> {
        self.check_turn(client, &request)?;
        self.pass_turn_on(client, Some(&request));
        let has_reply = request.has_reply();
        let session = &mut self.sessions[client];
        session.unconfirmed |= !has_reply;
        if !matches!(request, Request::Cancel | Request::Requeue) {
            session.popped = None;
        }
        if has_reply && request != Request::Cancel && session.report_deferred() {
            return Ok(());
        }
        let outcome = match dropped {
            Some(key) => Err(self.table.full(&key)),
            None => self.apply(client, request),
        };
        let Err(refusal) = outcome else { return Ok(()) };
        let session = &mut self.sessions[client];
        match session.dialect {
            Dialect::Torch => return Err(Violation::Refused(refusal.to_string())),
            Dialect::Ringlet if has_reply => session.refuse(&refusal.to_string()),
            Dialect::Ringlet => session.defer(refusal),
        }
        Ok(())
    }

    fn check_turn(&self, client: ClientId, request: &Request) -> Result<(), Violation> {
        use Request::{Barrier, Fetch, Requeue, Take, Validate, Wait};
        let what = match request {
            Validate(_) => "a second VALIDATE",
            Fetch(_) | Take(_) | Requeue if self.sessions[client].dialect == Dialect::Torch => {
                "an extended request without asking for the extension"
            }
            Wait(_) | Barrier(..) | Fetch(_) | Take(_) if self.waits.is_waiting(client) => {
                "a wait while another was pending"
            }
            _ => return Ok(()),
        };
        Err(Violation::OutOfTurn(what))
    }
}
