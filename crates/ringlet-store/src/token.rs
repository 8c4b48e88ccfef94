//! The shared secret that admits a client.
//!
//! The server sends a challenge that it never repeats, and the client answers with HMAC-SHA256
//! of it under the token. So the token stays off the wire, and a recorded answer is useless.

use std::fmt;
use std::os::unix::ffi::OsStrExt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// A challenge, or the answer to one.
pub type Digest = [u8; 32];

/// Keeps a proof from being valid wherever else the same secret is used.
const CONTEXT: &[u8] = b"ringlet store admission 1";

/// A secret that a server and its clients share.
#[derive(Clone)]
pub struct Token(Hmac<Sha256>);

impl Token {
    /// A token of any length.
    pub fn new(secret: &[u8]) -> Self {
        Self(Hmac::new_from_slice(secret).expect("HMAC takes a key of any length"))
    }

    /// The token in `RINGLET_STORE_TOKEN`, unless that is unset or empty.
    pub fn from_env() -> Option<Self> {
        let secret = std::env::var_os("RINGLET_STORE_TOKEN")?;
        (!secret.is_empty()).then(|| Self::new(secret.as_bytes()))
    }

    /// What only a holder of the token can answer to `challenge`.
    pub fn prove(&self, challenge: &[u8]) -> Digest {
        self.mac(challenge).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub(crate) fn accepts(&self, challenge: &[u8], proof: &Digest) -> bool {
        self.mac(challenge).verify_slice(proof).is_ok()
    }

    fn mac(&self, challenge: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update(CONTEXT).chain_update(challenge)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}
