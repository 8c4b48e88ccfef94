//! The frames of a collective's first step: a header, then a payload.
//!
//! Nothing else between hosts has a frame. Once the fingerprints are unanimous, both ends of a stream
//! know the length of all that follows.

use ringlet_call::Fingerprint;

/// Opens every frame, so that a stream that has lost its place is noticed.
const MARK: [u8; 4] = *b"rlF1";

/// On the wire: the mark, then the length, the fingerprint and the balance, in little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The merged fingerprints of the hosts that the sender speaks for.
    pub fingerprint: Fingerprint,
    /// The bytes of payload that follow.
    pub len: u32,
}

/// Why bytes are not a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// They begin with these in place of the mark.
    #[error("the bytes {0:02x?} where a frame should begin")]
    Mark([u8; 4]),
    /// They announce more payload than any collective sends.
    #[error("a frame of {len} bytes, where the limit is {limit}")]
    TooLong {
        /// The length announced.
        len: u32,
        /// The most that is allowed.
        limit: usize,
    },
}

impl Header {
    /// The size on the wire.
    pub const SIZE: usize = 24;

    /// The header as it is sent.
    pub fn encode(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[..4].copy_from_slice(&MARK);
        bytes[4..8].copy_from_slice(&self.len.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.fingerprint.hash.to_le_bytes());
        bytes[16..].copy_from_slice(&self.fingerprint.balance.to_le_bytes());
        bytes
    }

    /// Reads a peer's header, whose payload may be `limit` bytes at most.
    pub fn decode(bytes: &[u8; Self::SIZE], limit: usize) -> Result<Self, Malformed> {
        fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
            std::array::from_fn(|index| bytes[at + index])
        }
        let (mark, len) = (field(bytes, 0), u32::from_le_bytes(field(bytes, 4)));
        if mark != MARK {
            return Err(Malformed::Mark(mark));
        }
        if len as usize > limit {
            return Err(Malformed::TooLong { len, limit });
        }
        let [hash, balance] = [8, 16].map(|at| u64::from_le_bytes(field(bytes, at)));
        Ok(Self { fingerprint: Fingerprint { hash, balance }, len })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_read_back_unless_it_is_unmarked_or_too_long() {
        let header =
            Header { fingerprint: Fingerprint { hash: u64::MAX - 1, balance: 7 }, len: 300 };
        let mut bytes = header.encode();
        assert_eq!(Header::decode(&bytes, 300), Ok(header));
        assert_eq!(Header::decode(&bytes, 299), Err(Malformed::TooLong { len: 300, limit: 299 }));
        bytes[..4].copy_from_slice(b"GET ");
        assert_eq!(Header::decode(&bytes, 300), Err(Malformed::Mark(*b"GET ")));
    }
}
