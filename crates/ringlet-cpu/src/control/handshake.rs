//! How two ranks prove to each other that they hold the job's secret. It owns no socket.
//!
//! | From | Bytes | Content |
//! |---|---|---|
//! | dialler | 43 | preamble, from, to, purpose, group, nonce |
//! | acceptor | 58 | preamble, nonce, MAC of all so far |
//! | dialler | 32 | MAC of all so far |
//! | acceptor | 1 | welcome |
//!
//! The preamble is a magic word and the protocol's version, and will never change. The MAC is
//! HMAC-SHA256; each side's nonce makes the other's proof good for this connection alone.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::directory::{Peer, Secret};
use super::{GroupId, PROTOCOL};

const MAGIC: &[u8; 8] = b"ringlet\0";
const PREAMBLE: usize = MAGIC.len() + 2;
const NONCE: usize = 16;
const MAC: usize = 32;
const HELLO: usize = PREAMBLE + 4 + 4 + 1 + 8 + NONCE;
const WELCOME: u8 = b'+';

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Purpose {
    /// Messages between two nodes.
    Control,
    /// A group's collectives, both ways.
    Collectives(GroupId),
    /// A group's point-to-point messages, from the dialler.
    P2p(GroupId),
}

/// Why a handshake ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// The other end is not a rank of this job, or not the one that was dialled.
    Unauthenticated,
    /// It speaks this other version of the protocol.
    Version(u16),
}

pub(super) fn version_mismatch(theirs: u16) -> String {
    format!(
        "another rank speaks version {theirs} of ringlet's protocol and this one version \
         {PROTOCOL}; install the same release of ringlet everywhere"
    )
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaiting {
    Hello,
    Challenge,
    Proof,
    Welcome,
    Nothing,
}

/// One end of a handshake.
pub(super) struct Handshake {
    secret: Secret,
    me: Peer,
    nonce: [u8; NONCE],
    awaiting: Awaiting,
    peer: Peer,
    purpose: Purpose,
    /// Every whole message so far, both ways.
    transcript: Vec<u8>,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

impl Handshake {
    /// The end that accepted the connection. `nonce` must be fresh and random.
    pub(super) fn accept(secret: Secret, me: Peer, nonce: [u8; NONCE]) -> Self {
        let (awaiting, purpose) = (Awaiting::Hello, Purpose::Control);
        let (transcript, incoming, outgoing) = Default::default();
        Self { secret, me, nonce, awaiting, peer: me, purpose, transcript, incoming, outgoing }
    }

    /// The end that made the connection.
    pub(super) fn dial(
        secret: Secret,
        me: Peer,
        nonce: [u8; NONCE],
        peer: Peer,
        purpose: Purpose,
    ) -> Self {
        let mut this = Self {
            awaiting: Awaiting::Challenge,
            peer,
            purpose,
            ..Self::accept(secret, me, nonce)
        };
        let (code, group) = match purpose {
            Purpose::Control => (0, 0),
            Purpose::Collectives(group) => (1, group),
            Purpose::P2p(group) => (2, group),
        };
        let (from, to) = ((me as u32).to_le_bytes(), (peer as u32).to_le_bytes());
        this.say(&[&preamble(), &from, &to, &[code], &group.to_le_bytes(), &nonce]);
        this
    }

    /// How many bytes to read next, at most. What follows them is not the handshake's.
    pub(super) fn wanted(&self) -> usize {
        let whole = match self.awaiting {
            Awaiting::Hello => HELLO,
            Awaiting::Challenge => PREAMBLE + NONCE + MAC,
            Awaiting::Proof => MAC,
            Awaiting::Welcome => 1,
            Awaiting::Nothing => 0,
        };
        whole - self.incoming.len()
    }

    /// What to write now, also after a refusal.
    pub(super) fn take_outgoing(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.outgoing)
    }

    /// Who is at the other end and why, once both have proved themselves.
    pub(super) fn established(&self) -> Option<(Peer, Purpose)> {
        (self.awaiting == Awaiting::Nothing).then_some((self.peer, self.purpose))
    }

    /// Takes up to [`Handshake::wanted`] of `bytes`.
    pub(super) fn feed(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        self.incoming.extend(&bytes[..bytes.len().min(self.wanted())]);
        if matches!(self.awaiting, Awaiting::Hello | Awaiting::Challenge) {
            self.check_preamble()?;
        }
        if self.wanted() > 0 {
            return Ok(());
        }
        let message = std::mem::take(&mut self.incoming);
        self.awaiting = match self.awaiting {
            Awaiting::Hello => {
                self.hear_hello(&message).ok_or(Refusal::Unauthenticated)?;
                self.say(&[&preamble(), &{ self.nonce }]);
                self.prove();
                Awaiting::Proof
            }
            Awaiting::Challenge => {
                self.verify(&message)?;
                self.prove();
                Awaiting::Welcome
            }
            Awaiting::Proof => {
                self.verify(&message)?;
                self.say(&[&[WELCOME]]);
                Awaiting::Nothing
            }
            Awaiting::Welcome if message != [WELCOME] => return Err(Refusal::Unauthenticated),
            Awaiting::Welcome | Awaiting::Nothing => Awaiting::Nothing,
        };
        Ok(())
    }

    fn check_preamble(&mut self) -> Result<(), Refusal> {
        if self.incoming.iter().zip(MAGIC).any(|(got, magic)| got != magic) {
            return Err(Refusal::Unauthenticated);
        }
        let Some(&[low, high]) = self.incoming.get(MAGIC.len()..PREAMBLE) else { return Ok(()) };
        let theirs = u16::from_le_bytes([low, high]);
        if theirs == PROTOCOL {
            return Ok(());
        }
        if self.awaiting == Awaiting::Hello {
            self.say(&[&preamble()]);
        }
        Err(Refusal::Version(theirs))
    }

    fn hear_hello(&mut self, hello: &[u8]) -> Option<()> {
        let (from, rest) = hello.get(PREAMBLE..)?.split_first_chunk()?;
        let (to, rest) = rest.split_first_chunk()?;
        let (code, rest) = rest.split_first()?;
        let group = u64::from_le_bytes(*rest.first_chunk()?);
        self.peer = u32::from_le_bytes(*from) as Peer;
        let purposes = [Purpose::Control, Purpose::Collectives(group), Purpose::P2p(group)];
        self.purpose = *purposes.get(usize::from(*code))?;
        self.transcript.extend(hello);
        (u32::from_le_bytes(*to) as Peer == self.me).then_some(())
    }

    fn say(&mut self, parts: &[&[u8]]) {
        self.outgoing.extend(parts.concat());
        self.transcript.extend(parts.concat());
    }

    fn mac(&self) -> Hmac<Sha256> {
        let mut key = [0; 64];
        key[..self.secret.len()].copy_from_slice(&self.secret);
        Hmac::<Sha256>::new(&key.into()).chain_update(&self.transcript)
    }

    fn prove(&mut self) {
        self.say(&[&self.mac().finalize().into_bytes()]);
    }

    /// `message` ends with the MAC of all that came before it.
    fn verify(&mut self, message: &[u8]) -> Result<(), Refusal> {
        let (said, proof) = message.split_at(message.len() - MAC);
        self.transcript.extend(said);
        self.mac().verify_slice(proof).map_err(|_| Refusal::Unauthenticated)?;
        self.transcript.extend(proof);
        Ok(())
    }
}

fn preamble() -> Vec<u8> {
    [&MAGIC[..], &PROTOCOL.to_le_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs both ends a byte at a time; `corrupt` flips a bit of the byte with that number.
    fn shake(secret: Secret, dialled: Peer, corrupt: usize) -> Result<(Peer, Purpose), Refusal> {
        let mut ends = [
            Handshake::dial(secret, 3, [1; NONCE], dialled, Purpose::P2p(9)),
            Handshake::accept([7; 32], 5, [2; NONCE]),
        ];
        let mut number = 0;
        for from in [0, 1, 0, 1] {
            for byte in ends[from].take_outgoing() {
                ends[1 - from].feed(&[byte ^ u8::from(number == corrupt)])?;
                number += 1;
            }
        }
        assert_eq!(ends[0].established(), Some((dialled, Purpose::P2p(9))));
        Ok(ends[1].established().unwrap())
    }

    #[test]
    fn only_the_right_secret_and_rank_get_in() {
        assert_eq!(shake([7; 32], 5, usize::MAX), Ok((3, Purpose::P2p(9))));
        assert_eq!(shake([8; 32], 5, usize::MAX), Err(Refusal::Unauthenticated));
        assert_eq!(shake([7; 32], 4, usize::MAX), Err(Refusal::Unauthenticated));
    }

    #[test]
    fn every_byte_counts() {
        for corrupt in 0..HELLO + PREAMBLE + NONCE + 2 * MAC + 1 {
            assert!(shake([7; 32], 5, corrupt).is_err(), "byte {corrupt}");
        }
        assert_eq!(shake([7; 32], 5, MAGIC.len()), Err(Refusal::Version(PROTOCOL ^ 1)));
    }
}
