//! What ranks must agree on in a call, and the two words that they compare to find out.

use std::fmt;
use std::hash::{Hash, Hasher};

use ringlet_kernels::{DType, ReduceOp};
use ringlet_work::Rank;
use serde::{Deserialize, Serialize};

use crate::OpType;

/// All of a collective that must be the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signature {
    /// What the call does.
    pub op_type: OpType,
    /// Absent for a barrier.
    pub dtype: Option<DType>,
    /// Absent unless the call reduces.
    pub op: Option<ReduceOp>,
    /// Absent unless the call has a root.
    pub root: Option<Rank>,
    /// Elements in the whole message. Absent where not every rank knows it.
    pub count: Option<u64>,
    /// A hash of the list of sizes, where the call is uneven or coalesced; else 0.
    pub division: u64,
    /// Where it runs.
    pub place: Place,
}

/// Where a call runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Place {
    /// In the CPU engine.
    Host,
    /// On a GPU, now.
    Gpu,
    /// In each replay of a CUDA graph. NCCL needs all ranks to capture a call, or none.
    Graph,
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let facts = [
            self.count.map(|count| format!("{count} elements")),
            self.dtype.map(|dtype| dtype.to_string()),
            self.op.map(|op| op.to_string()),
            self.root.map(|root| format!("root {root}")),
            (self.division != 0).then(|| format!("sizes that hash to {:08x}", self.division >> 32)),
            (self.place != Place::Host).then(|| "cuda".to_owned()),
            (self.place == Place::Graph).then(|| "in a CUDA graph".to_owned()),
        ];
        write!(
            f,
            "{}({})",
            self.op_type,
            facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
        )
    }
}

/// One rank's claim about a call, or several ranks' claims merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    /// A hash of the signature, never 0; 0 after merging fingerprints that differ.
    pub hash: u64,
    /// Checksums of (source, destination, count), those sent minus those received.
    pub balance: u64,
}

impl Fingerprint {
    /// The fingerprint of a step that an engine takes on its own account, the same on every rank.
    pub const INTERNAL: Self = Self { hash: 1, balance: 0 };

    /// Merges in any order, but each rank's fingerprint must be counted exactly once.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        let same = self.hash == other.hash;
        Self {
            hash: if same { self.hash } else { 0 },
            balance: self.balance.wrapping_add(other.balance),
        }
    }

    /// Whether the ranks made the same call, once all their fingerprints are merged.
    pub fn is_agreed(self) -> bool {
        self.hash != 0 && self.balance == 0
    }
}

/// A hash that is the same in every process, and quick on a few integers. Never 0 or 1.
pub fn stable_hash(value: impl Hash) -> u64 {
    let mut mixer = Mixer(0x243F_6A88_85A3_08D3);
    value.hash(&mut mixer);
    mixer.finish().max(2)
}

/// std's hashers may change between Rust releases, and ranks must agree.
struct Mixer(u64);

impl Hasher for Mixer {
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            self.write_u64(u64::from_le_bytes(word));
        }
    }

    /// A bijection of the state, so inputs that differ in one word never collide.
    #[inline]
    fn write_u64(&mut self, word: u64) {
        let mixed = (self.0 ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        self.0 = mixed ^ (mixed >> 32);
    }

    #[inline]
    fn write_u8(&mut self, word: u8) {
        self.write_u64(word.into());
    }

    #[inline]
    fn write_usize(&mut self, word: usize) {
        self.write_u64(word as u64);
    }

    /// Mixes once more, since checksums are added up and must not cancel.
    #[inline]
    fn finish(&self) -> u64 {
        let mixed = self.0.wrapping_mul(0xD6E8_FEB8_6659_FD93);
        mixed ^ (mixed >> 29)
    }
}
