//! The little that the engine says to its peers on the CPU side: ids, and what each has called.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use ringlet_call::{
    Buffer, CallArgs, CallMetadata, DType, Device, Geometry, Lazy, OpSpec, OpType, Operand, Owner,
    message_mismatch,
};
use ringlet_work::{Rank, Result};

use crate::peers::{Completion, Peers};

/// Messages between two ranks keep their order within a topic.
#[derive(Clone, Copy)]
pub(crate) enum Topic {
    /// The id of a communicator.
    Id,
    /// What one end says of a message: on the pair's own communicator or the group's.
    Message { unbatched: bool, from_sender: bool },
}

impl Topic {
    fn tag(self) -> i64 {
        match self {
            Self::Id => 0,
            Self::Message { unbatched, from_sender } => {
                1 + 2 * i64::from(unbatched) + i64::from(from_sender)
            }
        }
    }
}

/// A few bytes to pass between ranks.
pub(crate) struct OobBuffer<const N: usize>(Arc<[AtomicU8; N]>);

impl<const N: usize> OobBuffer<N> {
    pub(crate) fn new(bytes: [u8; N]) -> Self {
        Self(Arc::new(bytes.map(AtomicU8::new)))
    }

    /// To be asked only while no call on the buffer is under way.
    pub(crate) fn bytes(&self) -> [u8; N] {
        self.0.each_ref().map(|byte| byte.load(Ordering::Relaxed))
    }

    /// Starts a send, a receive or a broadcast of the buffer.
    pub(crate) fn pass(
        &self,
        peers: &dyn Peers,
        op_type: OpType,
        peer: Rank,
        topic: Topic,
    ) -> Result<Completion> {
        let address = self.0.as_ptr().expose_provenance();
        let geometry =
            Geometry { address, shape: &[N], strides: &[], unit: 1, lazy: Lazy::default() };
        // SAFETY: the owner keeps the bytes alive, atomics may be written through a shared
        // pointer, and `bytes` is not asked while the call runs.
        let buffer = unsafe {
            Buffer::new(geometry, DType::U8, Device::Cpu, true, Owner::new(self.0.clone()))
        };
        let request = CallArgs {
            output: Operand::Whole(buffer),
            input: Operand::InPlace,
            peer: Some(peer as i64),
            tag: topic.tag(),
            ..CallArgs::default()
        };
        let spec = OpSpec { op_type, output: "".into(), input: "".into(), peer: "".into() };
        peers.start(request.check(&spec, peers.rank_info())?, peers.timeout())
    }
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
    let claim = format!("{count} elements of {}", metadata.dtype);
    let mut ours = [b' '; 64];
    ours.iter_mut().zip(claim.bytes()).for_each(|(slot, byte)| *slot = byte);
    let (sends, theirs) = (metadata.op_type == OpType::Send, OobBuffer::new(ours));
    let topic = |from_sender| Topic::Message { unbatched, from_sender };
    let told = OobBuffer::new(ours).pass(&**peers, OpType::Send, peer, topic(sends))?;
    let heard = theirs.pass(&**peers, OpType::Recv, peer, topic(!sends))?;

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
