//! How the two ends of a connection check each other's version, and prove that they hold one
//! secret. It owns no socket.
//!
//! | From | Bytes | Content |
//! |---|---|---|
//! | dialler | 26 + `N` | preamble, nonce, purpose |
//! | acceptor | 26 | preamble, nonce |
//! | dialler | 32 | MAC of all so far |
//! | acceptor | 32 | MAC of all so far, or zeroes for a refusal |
//!
//! The preamble is a magic word and the version, and will never change. The MAC is HMAC-SHA256;
//! each side's nonce makes the other's proof good for this connection alone. The dialler proves
//! itself first, so that calling a listener yields nothing to test guesses of the secret against.

use std::mem::take;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// How each end's first message begins.
pub const MAGIC: &[u8; 8] = b"ringlet\0";
const PREAMBLE: usize = MAGIC.len() + size_of::<u16>();

/// Must be fresh and unpredictable for each handshake.
pub type Nonce = [u8; 16];
/// An HMAC-SHA256.
pub type Proof = [u8; 32];

/// What admits a connection. It never crosses one, and is not printed.
#[derive(Clone, Debug)]
pub struct Secret(Hmac<Sha256>);

impl Secret {
    /// A proof holds only where `context`, which names the protocol and the listener, is the same.
    pub fn new(key: &[u8], context: &[u8]) -> Self {
        let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
        Self(mac.chain_update((context.len() as u64).to_le_bytes()).chain_update(context))
    }

    /// What only a holder of the secret can make of `bytes`.
    pub fn sign(&self, bytes: &[u8]) -> Proof {
        self.0.clone().chain_update(bytes).finalize().into_bytes().into()
    }

    /// Whether `proof` is what [`Self::sign`] gives, compared in constant time.
    pub fn verify(&self, bytes: &[u8], proof: &Proof) -> bool {
        self.0.clone().chain_update(bytes).verify_slice(proof).is_ok()
    }
}

/// Why a handshake ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Refusal {
    #[error("it does not hold the same secret")]
    Unauthenticated,
    #[error(
        "it speaks version {theirs} of ringlet's protocol and this process version {ours}; \
         install the same release of ringlet everywhere"
    )]
    Version { theirs: u16, ours: u16 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Awaiting {
    Hello,
    Challenge,
    Proof,
    Welcome,
    Nothing,
}

/// One end of a handshake, in which the dialler states its purpose in `N` bytes.
#[derive(Debug)]
pub struct Handshake<const N: usize> {
    /// Has taken in every whole message so far, both ways.
    transcript: Hmac<Sha256>,
    version: u16,
    nonce: Nonce,
    purpose: [u8; N],
    awaiting: Awaiting,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

impl<const N: usize> Handshake<N> {
    /// The end that accepted the connection.
    pub fn accept(secret: &Secret, version: u16, nonce: Nonce) -> Self {
        let (transcript, awaiting) = (secret.0.clone(), Awaiting::Hello);
        let (incoming, outgoing) = Default::default();
        Self { transcript, version, nonce, purpose: [0; N], awaiting, incoming, outgoing }
    }

    /// The end that made the connection.
    pub fn dial(secret: &Secret, version: u16, nonce: Nonce, purpose: [u8; N]) -> Self {
        let mut this = Self::accept(secret, version, nonce);
        (this.awaiting, this.purpose) = (Awaiting::Challenge, purpose);
        this.introduce(&[&nonce[..], &purpose].concat());
        this
    }

    /// How many bytes to read next, at most. What follows them is not the handshake's.
    pub fn wanted(&self) -> usize {
        let whole = match self.awaiting {
            Awaiting::Hello => PREAMBLE + size_of::<Nonce>() + N,
            Awaiting::Challenge => PREAMBLE + size_of::<Nonce>(),
            Awaiting::Proof | Awaiting::Welcome => size_of::<Proof>(),
            Awaiting::Nothing => 0,
        };
        whole - self.incoming.len()
    }

    /// What to write now, also after a refusal.
    pub fn take_outgoing(&mut self) -> Vec<u8> {
        take(&mut self.outgoing)
    }

    /// The dialler's purpose, once both ends have proved themselves.
    pub fn established(&self) -> Option<[u8; N]> {
        (self.awaiting == Awaiting::Nothing).then_some(self.purpose)
    }

    /// Once it is established: a key that both ends have, for this connection alone.
    pub fn export_key(&self) -> Proof {
        self.transcript.clone().finalize().into_bytes().into()
    }

    /// Takes up to [`Handshake::wanted`] of `bytes`. After a refusal, close the connection.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        self.incoming.extend(&bytes[..bytes.len().min(self.wanted())]);
        match self.awaiting {
            Awaiting::Hello | Awaiting::Challenge => self.check_preamble()?,
            Awaiting::Proof | Awaiting::Welcome if self.wanted() == 0 => self.check_proof()?,
            _ => {}
        }
        if self.wanted() > 0 {
            return Ok(());
        }
        let message = take(&mut self.incoming);
        self.transcript.update(&message);
        self.awaiting = match self.awaiting {
            Awaiting::Hello => {
                self.purpose.copy_from_slice(&message[message.len() - N..]);
                self.introduce(&{ self.nonce });
                Awaiting::Proof
            }
            Awaiting::Challenge => {
                self.prove();
                Awaiting::Welcome
            }
            Awaiting::Proof => {
                self.prove();
                Awaiting::Nothing
            }
            Awaiting::Welcome | Awaiting::Nothing => Awaiting::Nothing,
        };
        Ok(())
    }

    fn check_preamble(&mut self) -> Result<(), Refusal> {
        if self.incoming.iter().zip(MAGIC).any(|(got, magic)| got != magic) {
            return Err(Refusal::Unauthenticated);
        }
        let Some(&[low, high]) = self.incoming.get(MAGIC.len()..PREAMBLE) else { return Ok(()) };
        let (theirs, ours) = (u16::from_le_bytes([low, high]), self.version);
        if theirs == ours {
            return Ok(());
        }
        if self.awaiting == Awaiting::Hello {
            self.introduce(&[]);
        }
        Err(Refusal::Version { theirs, ours })
    }

    /// Compares in constant time.
    fn check_proof(&mut self) -> Result<(), Refusal> {
        if self.transcript.clone().verify_slice(&self.incoming).is_ok() {
            return Ok(());
        }
        if self.awaiting == Awaiting::Proof {
            self.say(&Proof::default());
        }
        Err(Refusal::Unauthenticated)
    }

    fn introduce(&mut self, rest: &[u8]) {
        self.say(&[&MAGIC[..], &self.version.to_le_bytes(), rest].concat());
    }

    fn prove(&mut self) {
        self.say(&self.transcript.clone().finalize().into_bytes());
    }

    fn say(&mut self, bytes: &[u8]) {
        self.outgoing.extend(bytes);
        self.transcript.update(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHOLE: usize = 29 + 26 + 32 + 32;
    type Outcome = Result<Option<[u8; 3]>, Refusal>;

    fn secret() -> Secret {
        Secret::new(b"key", b"here")
    }

    /// Runs both ends a byte at a time, with a bit flipped in the byte numbered `corrupt`.
    /// Returns how each ended, and the four messages.
    fn shake(dialler: &Secret, version: u16, corrupt: usize) -> ([Outcome; 2], Vec<Vec<u8>>) {
        let mut ends = [
            Handshake::dial(dialler, version, [1; 16], *b"why"),
            Handshake::accept(&secret(), 1, [2; 16]),
        ];
        let (mut outcomes, mut messages, mut number) = ([Ok(None); 2], Vec::new(), 0);
        for to in [1, 0, 1, 0] {
            let message = ends[1 - to].take_outgoing();
            for byte in &message {
                let (end, byte) = (&mut ends[to], byte ^ u8::from(number == corrupt));
                outcomes[to] =
                    outcomes[to].and_then(|_| end.feed(&[byte]).map(|()| end.established()));
                number += 1;
            }
            messages.push(message);
        }
        (outcomes, messages)
    }

    #[test]
    fn only_the_right_key_and_context_get_in() {
        let (outcomes, messages) = shake(&secret(), 1, WHOLE);
        assert_eq!((outcomes, messages.concat().len()), ([Ok(Some(*b"why")); 2], WHOLE));
        for other in [Secret::new(b"guess", b"here"), Secret::new(b"key", b"there")] {
            let (outcomes, messages) = shake(&other, 1, WHOLE);
            assert_eq!(outcomes, [Err(Refusal::Unauthenticated); 2]);
            assert_eq!(messages[3], [0; 32], "a stranger is shown no proof");
        }
    }

    #[test]
    fn every_byte_counts() {
        for corrupt in 0..WHOLE {
            let ([dialler, acceptor], _) = shake(&secret(), 1, corrupt);
            assert!(!matches!(dialler, Ok(Some(_))), "byte {corrupt}");
            assert_eq!(matches!(acceptor, Ok(Some(_))), corrupt >= WHOLE - 32, "byte {corrupt}");
        }
    }

    #[test]
    fn both_ends_learn_of_another_version() {
        let expected =
            [(1, 2), (2, 1)].map(|(theirs, ours)| Err(Refusal::Version { theirs, ours }));
        assert_eq!(shake(&secret(), 2, WHOLE).0, expected);
    }

    #[test]
    fn a_recorded_or_reflected_proof_is_useless() {
        let (_, messages) = shake(&secret(), 1, WHOLE);
        let mut acceptor = Handshake::<3>::accept(&secret(), 1, [3; 16]);
        acceptor.feed(&messages[0]).unwrap();
        assert_eq!(acceptor.feed(&messages[2]), Err(Refusal::Unauthenticated));
        let mut dialler = Handshake::dial(&secret(), 1, [1; 16], *b"why");
        dialler.feed(&messages[1]).unwrap();
        assert_eq!(dialler.feed(&messages[2]), Err(Refusal::Unauthenticated));
    }

    #[test]
    fn printing_a_secret_shows_nothing_of_it() {
        assert_eq!(format!("{:?}", secret()), format!("{:?}", Secret::new(b"other", b"")));
    }
}
