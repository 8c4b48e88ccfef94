//! What nodes tell each other about a group, and how it is framed on a control link.

use ringlet_sys::memory::SharedMemory;
use ringlet_work::Error;
use serde::{Deserialize, Serialize};

use super::GroupId;
use super::agree::AgreeMessage;
use super::report::SurveyMessage;

/// The version of all that ranks say to each other: in the store, on sockets and in memory.
pub(crate) const VERSION: u16 = 6;
/// The longest frame that a peer may send.
const LONGEST: usize = 16 << 20;

/// What a stream or a region is for, within its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Channel {
    /// The memory that a host's ranks run their collectives in.
    Slots,
    Collectives,
    P2p,
    /// The sender's shared tensors, for collectives and for messages.
    Heap,
    P2pHeap,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Message {
    /// Memory to share. Between processes it goes beside the frame, as a descriptor.
    Memory {
        channel: Channel,
        #[serde(skip)]
        memory: Option<SharedMemory>,
    },
    /// The sender waits for the receiver, and wants to hear if it leaves or meets a fault.
    Subscribe,
    /// The sender has left the group, after `finished` collectives; `None` if it never made it.
    Left { finished: Option<u64> },
    /// The group is broken.
    Fault(Fault),
    /// Another group has broken, so the members are to dump their records. Requests are numbered.
    Dump(usize),
    /// Only on a connection of its own, and of no group.
    Survey(SurveyMessage),
    /// A step in agreeing on who is left.
    Shrink(AgreeMessage),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Fault {
    /// The first cause.
    pub(crate) error: Error,
    /// The collectives that the rank that saw it had finished. The others can finish those too.
    pub(crate) finished: u64,
}

pub(crate) fn version_mismatch(theirs: u16) -> String {
    format!(
        "another rank speaks version {theirs} of ringlet's protocol and this one version \
         {VERSION}; install the same release of ringlet everywhere"
    )
}

/// A frame: a 32-bit length, then the group and the message.
pub(crate) fn encode(group: GroupId, message: &Message) -> postcard::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(&(group, message), vec![0; 4])?;
    let len = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&len.to_le_bytes());
    Ok(frame)
}

/// Finds frames in a stream of bytes.
#[derive(Default)]
pub(crate) struct Parser {
    received: Vec<u8>,
}

impl Parser {
    pub(crate) fn feed(&mut self, bytes: &[u8]) {
        self.received.extend(bytes);
    }

    pub(crate) fn next(&mut self) -> postcard::Result<Option<(GroupId, Message)>> {
        let Some((len, rest)) = self.received.split_first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(*len) as usize;
        if len > LONGEST {
            return Err(postcard::Error::DeserializeBadEncoding);
        }
        let Some(frame) = rest.get(..len) else { return Ok(None) };
        let parsed = postcard::from_bytes(frame)?;
        self.received.drain(..4 + len);
        Ok(Some(parsed))
    }
}
