//! `RINGLET_SECRET`, from which come the keys of a job's connections and of its entries in a store.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::OnceLock;

use ring::pbkdf2::{self, PBKDF2_HMAC_SHA256};
use ringlet_work::{Error, Result, setting};

const VARIABLE: &str = "RINGLET_SECRET";
const SHORTEST: usize = 16;
/// Whoever reads the store or a handshake can test guesses at leisure. This makes each cost 10 ms.
const ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).expect("it is not zero");

/// The first that this process has joined a job with.
static KEPT: OnceLock<JobSecret> = OnceLock::new();

/// It is never printed, not even in an error about it.
#[derive(Clone, PartialEq, Eq)]
pub struct JobSecret(String);

impl JobSecret {
    /// A blank one is refused: it is what a missing file gives, and must not turn encryption off.
    pub(crate) fn from_environment() -> Result<Option<Self>> {
        let Some(text) = std::env::var_os(VARIABLE) else { return Ok(KEPT.get().cloned()) };
        let problem = match text.to_str().map(setting::unquoted) {
            Some(text) if text.chars().count() >= SHORTEST => return Ok(Some(Self(text.into()))),
            Some("") => "is set but empty".into(),
            Some(_) => format!("is too short to be safe, with fewer than {SHORTEST} characters"),
            None => "is not text".into(),
        };
        Err(Error::Value(format!(
            "{VARIABLE} {problem}. Make one with `openssl rand -hex 32` and set it alike on every \
             rank, or unset it to do without encryption"
        )))
    }

    /// Keeps it in force if the variable goes, as when a program hides it from its children.
    pub(crate) fn keep(&self) -> &Self {
        let _ = KEPT.set(self.clone());
        self
    }

    /// It is slow on purpose.
    pub fn key(&self) -> [u8; 32] {
        let mut key = [0; 32];
        pbkdf2::derive(
            PBKDF2_HMAC_SHA256,
            ROUNDS,
            VARIABLE.as_bytes(),
            self.0.as_bytes(),
            &mut key,
        );
        key
    }
}

impl fmt::Debug for JobSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JobSecret")
    }
}
