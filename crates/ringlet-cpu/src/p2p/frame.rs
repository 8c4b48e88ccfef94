//! What travels on a pipe: frames of a fixed size, some followed by a payload.

use ringlet_call::{Call, DType};
use serde::{Deserialize, Serialize};

use crate::remote::Exposed;

/// The size of an encoded frame: a cache line, so that a payload in a ring begins on one.
pub(super) const FRAME: usize = 64;
/// A message up to this size is sent without asking, while the window allows.
pub(super) const LARGEST_EAGER: usize = 32 << 10;
/// The most that a receiver holds of one sender's messages that it has not asked for yet.
pub(super) const WINDOW: usize = 96 << 10;

/// What a message is, for matching it to a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Envelope {
    pub(super) tag: i64,
    pub(super) dtype: DType,
    pub(super) len: usize,
}

impl Envelope {
    pub(super) fn of(call: &Call) -> Self {
        Self { tag: call.tag(), dtype: call.dtype(), len: call.bytes() }
    }

    /// What sending it eagerly takes of the window.
    pub(super) fn cost(&self) -> usize {
        self.len + 3 * FRAME / 2
    }

    pub(super) fn describe(&self) -> String {
        if self.dtype == DType::OBJECT {
            return format!("an object with tag {}", self.tag);
        }
        let count = self.len.checked_div(self.dtype.size()).unwrap_or(0);
        format!("{count} elements of {} with tag {}", self.dtype, self.tag)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Frame {
    /// The whole message follows.
    Eager(Envelope),
    /// A message waits at the sender, where a receiver on its host may be able to read it.
    ReadyToSend { id: u32, envelope: Envelope, exposed: Option<Exposed> },
    /// The receiver wants what is left of an offered message.
    ClearToSend { id: u32 },
    /// The receiver has itself read the next `len` bytes of an offered message.
    Read { id: u32, len: usize },
    /// The receive that matched an offer expects something else.
    Reject { id: u32, expected: Envelope },
    /// The next `len` bytes of an accepted message follow.
    Data { id: u32, len: usize },
    /// The receiver has freed this much of the window.
    Credit(usize),
}

impl Frame {
    pub(super) fn encode(&self) -> [u8; FRAME] {
        let mut bytes = [0; FRAME];
        let fits = postcard::to_slice(self, &mut bytes).is_ok();
        debug_assert!(fits);
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_frame_fits() {
        let dtype = DType::Opaque { size: u32::MAX, tag: u16::MAX };
        let expected = Envelope { tag: i64::MIN, dtype, len: usize::MAX };
        let decoded = Frame::decode(&Frame::Reject { id: u32::MAX, expected }.encode());
        assert!(matches!(decoded, Some(Frame::Reject { expected: same, .. }) if same == expected));
        let exposed = Some(Exposed::Private { address: usize::MAX });
        let frame = Frame::ReadyToSend { id: u32::MAX, envelope: expected, exposed };
        let decoded = Frame::decode(&frame.encode());
        assert!(
            matches!(decoded, Some(Frame::ReadyToSend { envelope, .. }) if envelope == expected)
        );
    }
}
