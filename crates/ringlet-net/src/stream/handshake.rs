//! How a stream begins: the [`Handshake`], and if it is to be encrypted the two messages of
//! `Noise_NNpsk0_25519_AESGCM_SHA256`. It owns no socket.
//!
//! Noise's pre-shared key comes from the secret and from all of the first handshake, which binds
//! the two together. Its own keys are drawn for the one stream, so a secret that leaks later opens
//! no recording.
//!
//! It is Noise and not TLS because ranks share a secret and have no certificates, and rustls has no
//! pre-shared keys. Both run on `ring`: on Zen 3, aws-lc is no faster and takes longer to build.

use std::mem::take;

use ringlet_work::handshake::{Handshake, Refusal};
use snow::{Builder, HandshakeState};

use super::Cipher;

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// A public key and a tag.
const MESSAGE: usize = 48;

/// One end. Its methods are those of [`Handshake`].
pub struct StreamHandshake<const N: usize> {
    proof: Handshake<N>,
    is_dialler: bool,
    keys: Keys,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

enum Keys {
    /// None are wanted, or they have been taken.
    None,
    AfterProof,
    Exchanging(Box<HandshakeState>),
}

impl<const N: usize> StreamHandshake<N> {
    /// Both ends must agree on `encrypts`.
    pub fn new(proof: Handshake<N>, is_dialler: bool, encrypts: bool) -> Self {
        let keys = if encrypts { Keys::AfterProof } else { Keys::None };
        Self { proof, is_dialler, keys, incoming: Vec::new(), outgoing: Vec::new() }
    }

    /// How many bytes to read next, at most.
    pub fn wanted(&self) -> usize {
        match &self.keys {
            Keys::Exchanging(noise) if !noise.is_handshake_finished() => {
                MESSAGE - self.incoming.len()
            }
            _ => self.proof.wanted(),
        }
    }

    /// What to write now, also after a refusal.
    pub fn take_outgoing(&mut self) -> Vec<u8> {
        [self.proof.take_outgoing(), take(&mut self.outgoing)].concat()
    }

    /// The dialler's purpose, once nothing more is to be read.
    pub fn established(&self) -> Option<[u8; N]> {
        let is_done = match &self.keys {
            Keys::None => true,
            Keys::AfterProof => false,
            Keys::Exchanging(noise) => noise.is_handshake_finished(),
        };
        self.proof.established().filter(|_| is_done)
    }

    /// Takes up to [`Self::wanted`] of `bytes`. After a refusal, close the connection.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        let outcome = if let Keys::Exchanging(_) = self.keys {
            self.incoming.extend(&bytes[..bytes.len().min(self.wanted())]);
            self.exchange()
        } else {
            self.proof.feed(bytes)?;
            let is_due = matches!(self.keys, Keys::AfterProof) && self.proof.wanted() == 0;
            if is_due { self.begin_exchange() } else { Ok(()) }
        };
        outcome.map_err(|_| Refusal::Unauthenticated)
    }

    fn begin_exchange(&mut self) -> Result<(), snow::Error> {
        let key = self.proof.export_key();
        let builder = Builder::new(PATTERN.parse()?).psk(0, &key)?;
        let build =
            if self.is_dialler { Builder::build_initiator } else { Builder::build_responder };
        self.keys = Keys::Exchanging(build(builder)?.into());
        self.exchange()
    }

    fn exchange(&mut self) -> Result<(), snow::Error> {
        let Keys::Exchanging(noise) = &mut self.keys else { return Ok(()) };
        if self.incoming.len() == MESSAGE {
            noise.read_message(&take(&mut self.incoming), &mut [])?;
        }
        if noise.is_my_turn() && !noise.is_handshake_finished() {
            let mut message = [0; MESSAGE];
            noise.write_message(&[], &mut message)?;
            self.outgoing.extend(message);
        }
        Ok(())
    }

    /// Once it is established: what encrypts the rest of the stream, if anything does.
    pub fn take_cipher(&mut self) -> Result<Option<Cipher>, Refusal> {
        match std::mem::replace(&mut self.keys, Keys::None) {
            Keys::None => Ok(None),
            Keys::AfterProof => Err(Refusal::Unauthenticated),
            Keys::Exchanging(noise) => match noise.into_transport_mode() {
                Ok(noise) => Ok(Some(Cipher::new(noise))),
                Err(_) => Err(Refusal::Unauthenticated),
            },
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use ringlet_work::handshake::Secret;

    use super::*;

    /// Runs both ends a byte at a time, with a bit flipped in the byte numbered `corrupt`.
    /// Returns them unless one refuses, and how many bytes passed.
    fn shake(corrupt: usize) -> (Option<[StreamHandshake<3>; 2]>, usize) {
        let secret = Secret::new(b"key", b"here");
        let mut ends = [
            StreamHandshake::new(Handshake::dial(&secret, 1, [1; 16], *b"why"), true, true),
            StreamHandshake::new(Handshake::accept(&secret, 1, [2; 16]), false, true),
        ];
        let mut number = 0;
        for to in [1, 0, 1, 0, 1, 0] {
            assert_eq!(ends[0].established(), None);
            for byte in ends[1 - to].take_outgoing() {
                if ends[to].feed(&[byte ^ u8::from(number == corrupt)]).is_err() {
                    return (None, number);
                }
                number += 1;
            }
        }
        (Some(ends), number)
    }

    pub(in crate::stream) fn ciphers() -> [Cipher; 2] {
        shake(usize::MAX).0.unwrap().map(|mut end| {
            assert_eq!((end.established(), end.wanted()), (Some(*b"why"), 0));
            end.take_cipher().unwrap().unwrap()
        })
    }

    #[test]
    fn every_byte_counts() {
        let (ends, whole) = shake(usize::MAX);
        assert!(ends.is_some());
        (0..whole).for_each(|corrupt| assert!(shake(corrupt).0.is_none(), "byte {corrupt}"));
    }
}
