//! The little that the engine says to its peers on the CPU side: how to meet, and what each has called.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use ringlet_call::{
    Buffer, CallArgs, CallMetadata, DType, Device, Geometry, Lazy, OpSpec, OpType, Operand, Owner,
    Place, message_mismatch,
};
use ringlet_work::{Rank, Result};

use crate::peers::{Completion, Peers};

/// Messages between two ranks keep their order within a topic.
#[derive(Clone, Copy)]
pub(crate) enum Topic {
    /// What two ranks say as they make a communicator.
    Meeting,
    /// What one end says of a message: on the pair's own communicator or the group's.
    Message { unbatched: bool, from_sender: bool },
}

impl Topic {
    fn tag(self) -> i64 {
        match self {
            Self::Meeting => 0,
            Self::Message { unbatched, from_sender } => {
                1 + 2 * i64::from(unbatched) + i64::from(from_sender)
            }
        }
    }
}

/// A few bytes to pass between ranks.
pub(crate) struct OobBuffer(Arc<Vec<AtomicU8>>);

impl OobBuffer {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(Arc::new(bytes.iter().copied().map(AtomicU8::new).collect()))
    }

    /// To be asked only while no call on the buffer is under way.
    pub(crate) fn bytes(&self) -> Vec<u8> {
        self.0.iter().map(|byte| byte.load(Ordering::Relaxed)).collect()
    }

    fn operand(&self) -> Operand {
        let (address, shape) = (self.0.as_ptr().expose_provenance(), &[self.0.len()]);
        let geometry = Geometry { address, shape, strides: &[], unit: 1, lazy: Lazy::default() };
        // SAFETY: the owner keeps the bytes alive, atomics may be written through a shared
        // pointer, and `bytes` is not asked while the call runs.
        Operand::Whole(unsafe {
            Buffer::new(geometry, DType::U8, Device::Cpu, true, Owner::new(self.0.clone()))
        })
    }

    /// Starts a send, a receive or a broadcast of the buffer.
    pub(crate) fn pass(
        &self,
        peers: &dyn Peers,
        (op_type, peer, topic): (OpType, Rank, Topic),
        timeout: Duration,
    ) -> Result<Completion> {
        let (output, input, peer) = (self.operand(), Operand::InPlace, Some(peer as i64));
        let args = CallArgs { output, input, peer, tag: topic.tag(), ..CallArgs::default() };
        start(peers, op_type, args, timeout)
    }

    /// Starts to fill the buffer with every rank's `part`.
    pub(crate) fn gather(
        &self,
        peers: &dyn Peers,
        part: &Self,
        timeout: Duration,
    ) -> Result<Completion> {
        let args =
            CallArgs { output: self.operand(), input: part.operand(), ..CallArgs::default() };
        start(peers, OpType::AllGather, args, timeout)
    }
}

fn start(
    peers: &dyn Peers,
    op_type: OpType,
    args: CallArgs,
    timeout: Duration,
) -> Result<Completion> {
    let spec = OpSpec { op_type, output: "".into(), input: "".into(), peer: "".into() };
    peers.start(args.check(&spec, peers.rank_info())?, timeout)
}

/// Starts to compare the call that `metadata` stands for with what the other ranks called. The two
/// ends of a message tell each other its size and type.
pub(crate) fn compare(
    peers: &Arc<dyn Peers>,
    metadata: CallMetadata,
    unbatched: bool,
    timeout: Duration,
) -> Result<Completion> {
    let Some(peer) = metadata.peer.filter(|_| metadata.op_type.is_message()) else {
        return peers.compare(metadata, timeout);
    };
    let count = metadata.bytes.checked_div(metadata.dtype.size()).unwrap_or(0);
    let place = if metadata.signature.place == Place::Graph { " in a CUDA graph" } else { "" };
    let claim = format!("{count} elements of {}{place}", metadata.dtype);
    let mut ours = [b' '; 96];
    ours.iter_mut().zip(claim.bytes()).for_each(|(slot, byte)| *slot = byte);
    let (sends, theirs) = (metadata.op_type == OpType::Send, OobBuffer::new(&ours));
    let topic = |from_sender| Topic::Message { unbatched, from_sender };
    let told = OobBuffer::new(&ours).pass(&**peers, (OpType::Send, peer, topic(sends)), timeout)?;
    let heard = theirs.pass(&**peers, (OpType::Recv, peer, topic(!sends)), timeout)?;

    let (me, site) = (metadata.rank_info.rank, peers.site(metadata.op_type.to_string()));
    let peers = peers.clone();
    let check = move || {
        if theirs.bytes() == ours {
            return Ok(());
        }
        let text = String::from_utf8_lossy(&theirs.bytes()).into_owned();
        let (ours, theirs) = ((me, &*claim), (peer, text.trim_end()));
        let (sent, expected) = if sends { (ours, theirs) } else { (theirs, ours) };
        Err(message_mismatch(site.clone(), sent, expected, &|ranks| peers.named(ranks)))
    };
    Ok(Box::new(move || Some(heard()?.and(told()?).and_then(|()| check()))))
}
