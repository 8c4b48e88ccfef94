//! How a connection is let in: VALIDATE, then any greeting, then any proof of the token.

use super::{Session, Violation};
use crate::protocol::{Dialect, Greeting, HELLO_KEY, Instance, MAGIC, Request, Status};
use crate::token::{Digest, Token};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Connected,
    Validated,
    Challenged(Digest),
    Admitted,
}

#[derive(Debug)]
pub(super) struct Authenticator {
    token: Option<Token>,
    instance: Instance,
    /// Turns a serial number into a challenge that nobody can predict.
    secret: Token,
    challenges: u64,
}

impl Authenticator {
    pub fn new(token: Option<Token>, seed: &[u8; 32]) -> Self {
        let secret = Token::new(seed);
        let digest = secret.prove(b"instance");
        Self { token, instance: std::array::from_fn(|index| digest[index]), secret, challenges: 0 }
    }

    /// Answers a request that belongs to the handshake, and hands back one that may go on.
    pub fn authenticate(
        &mut self,
        session: &mut Session,
        request: Request,
    ) -> Result<Option<Request>, Violation> {
        match (session.stage, request) {
            (Stage::Connected, Request::Validate(MAGIC)) => {
                session.stage =
                    if self.token.is_some() { Stage::Validated } else { Stage::Admitted };
            }
            (Stage::Connected, _) => return Err(Violation::NotValidated),
            (_, Request::Get(key)) if session.dialect == Dialect::Torch && key == HELLO_KEY => {
                self.greet(session);
            }
            (Stage::Admitted, request) => return Ok(Some(request)),
            // torch's client would take a close here for a server that is still starting, and
            // retry until its timeout. It fails at its first real call instead.
            (Stage::Validated, Request::Ping(nonce)) => {
                session.send_queue.raw(&nonce.to_le_bytes());
            }
            (Stage::Challenged(challenge), Request::Prove(proof)) => {
                if !self.token.as_ref().is_some_and(|token| token.accepts(&challenge, &proof)) {
                    session.refuse("the token");
                    return Err(Violation::WrongToken);
                }
                session.stage = Stage::Admitted;
                session.status(Status::Done);
            }
            _ => return Err(Violation::NoToken),
        }
        Ok(None)
    }

    fn greet(&mut self, session: &mut Session) {
        let challenge = (session.stage != Stage::Admitted).then(|| {
            self.challenges += 1;
            self.secret.prove(&self.challenges.to_le_bytes())
        });
        session.send_queue.field(&Greeting { instance: self.instance, challenge }.to_bytes());
        session.dialect = Dialect::Ringlet;
        session.stage = challenge.map_or(Stage::Admitted, Stage::Challenged);
    }
}
