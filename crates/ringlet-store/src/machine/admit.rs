//! How a connection is let in: VALIDATE, then any greeting, then any handshake.

use ringlet_work::handshake::{Handshake, Nonce};

use super::{ClientId, Machine, Violation};
use crate::protocol::{Dialect, Greeting, HELLO_KEY, MAGIC, Malformed, Request, VERSION};
use crate::tls::{HANDSHAKE_RECORD, TlsFailure};

#[derive(Debug, Default)]
pub(super) enum Stage {
    #[default]
    Connected,
    Validated,
    Handshake(Box<Handshake<0>>),
    Admitted,
}

impl Machine {
    /// Answers a request that belongs to the opening, and hands back one that may go on.
    pub(super) fn admit(
        &mut self,
        client: ClientId,
        request: Request,
    ) -> Result<Option<Request>, Violation> {
        let session = &mut self.sessions[client];
        match (&session.stage, request) {
            (Stage::Connected, Request::Validate(MAGIC)) => {
                session.stage =
                    if self.token.is_some() { Stage::Validated } else { Stage::Admitted };
            }
            (Stage::Connected, _) => return Err(Violation::NotValidated),
            (_, Request::Get(key)) if session.dialect == Dialect::Torch && key == HELLO_KEY => {
                self.greet(client);
            }
            (Stage::Admitted, request) => return Ok(Some(request)),
            // torch's client would take a close here for a server that is still starting, and
            // retry until its timeout. It fails at its first real call instead.
            (_, Request::Ping(nonce)) => _ = session.send_queue.raw(&nonce.to_le_bytes()),
            _ => return Err(Violation::NoToken),
        }
        Ok(None)
    }

    /// Consumes what `input` holds of a handshake. Returns whether one was under way.
    pub(super) fn shake_hands(
        &mut self,
        client: ClientId,
        input: &mut &[u8],
    ) -> Result<bool, Violation> {
        let session = &mut self.sessions[client];
        let Stage::Handshake(handshake) = &mut session.stage else { return Ok(false) };
        let bytes = input.split_off(..handshake.wanted().min(input.len())).unwrap_or_default();
        let fed = handshake.feed(bytes);
        session.send_queue.raw(&handshake.take_outgoing());
        if handshake.established().is_some() {
            session.stage = Stage::Admitted;
        }
        Ok(fed.map(|()| true)?)
    }

    /// Why a client that sent something `malformed` must go.
    pub(super) fn turn_away(&mut self, client: ClientId, malformed: Malformed) -> Violation {
        let session = &mut self.sessions[client];
        let (Stage::Connected, Malformed::Opcode(HANDSHAKE_RECORD)) = (&session.stage, &malformed)
        else {
            return malformed.into();
        };
        // torch's client retries after a mere close, but gives up on an answer that is not TLS.
        session.refuse("TLS");
        Violation::Tls(TlsFailure::OffHere)
    }

    fn greet(&mut self, client: ClientId) {
        self.greetings += 1;
        let (instance, nonce) = (self.derive(0), self.derive(self.greetings));
        let session = &mut self.sessions[client];
        let greeting = Greeting { instance, requires_token: self.token.is_some() };
        session.send_queue.field(&greeting.to_bytes());
        session.dialect = Dialect::Ringlet;
        if let Some(token) = &self.token {
            session.stage = Stage::Handshake(Handshake::accept(token, VERSION, nonce).into());
        }
    }

    /// Turns a serial number into bytes that nobody can predict.
    fn derive(&self, serial: u64) -> Nonce {
        let signature = self.seed.sign(&serial.to_le_bytes());
        std::array::from_fn(|index| signature[index])
    }
}
