//! The one place that turns calls into NCCL steps.
//!
//! Steps: copy into scratch memory each input that NCCL cannot read where it lies; run the NCCL
//!   steps as one group; copy the part that a rank passes to itself; copy out of scratch memory
//!   each output that NCCL could not write where it lies.
//! Cost: contiguous buffers need no copy. A side that is strided, or a list that NCCL wants in
//!   one piece, costs one copy and scratch memory of its size.
//! Safe: the NCCL steps follow from the operation and the sizes alone, which the ranks share.
//!   Addresses, strides and whether a side is a list, which they do not share, decide only the
//!   copies. All inputs are staged before any output is written.

use ringlet_call::{Call, DType, Direction, Location, OpType, Overlap};
use ringlet_work::{Error, Rank, Result};
use smallvec::SmallVec;

use crate::arithmetic::Arithmetic;
use crate::ffi::{Memcpy, Scratch, Step, StridedCopy};

/// On one rank, NCCL 2.28 scales with a block for each this many bytes, 32 at most, and can lose
/// the remainder of dividing the count among them. A multiple has none, and less is one block.
const SINGLE_RANK_BLOCK: usize = 16 << 10;

/// What to enqueue, in the order of the fields.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub(crate) packs: Vec<Memcpy>,
    pub(crate) steps: SmallVec<[Step; 1]>,
    pub(crate) own_parts: Vec<Memcpy>,
    pub(crate) unpacks: Vec<Memcpy>,
}

/// Adds one call to a plan.
pub(crate) struct Planner<'a, 's> {
    pub(crate) plan: &'a mut Plan,
    pub(crate) scratch: &'a mut Scratch<'s>,
    pub(crate) call: &'a Call,
    pub(crate) arithmetic: Arithmetic,
    /// Of this call and those beside it.
    pub(crate) overlap: Overlap,
}

impl Planner<'_, '_> {
    pub(crate) fn run(mut self) -> Result<()> {
        let call = self.call;
        let (me, peer) = (call.rank_info().rank, call.peer().unwrap_or(0));
        let (input, output) = call.locations();
        let parts = (0..call.rank_info().size).map(|rank| (rank, call.parts(rank)));
        match call.op_type() {
            OpType::Barrier => {
                let byte = self.scratch.gpu.spare_byte;
                self.step(OpType::AllReduce, (byte, byte), 1, 0);
            }
            OpType::AllReduce | OpType::Reduce | OpType::Send => self.whole(input.len())?,
            OpType::Recv => self.whole(output.len())?,
            OpType::Broadcast => {
                let data = if me == peer { self.read(input)? } else { self.write(output)? };
                self.step(OpType::Broadcast, (data, data), call.bytes(), peer);
            }
            OpType::AllGather if call.is_even() => self.whole(input.len())?,
            OpType::AllGather => {
                let own = self.read(input)?;
                for (root, (_, part)) in parts {
                    let to = self.write(part)?;
                    let from = if root == me { own } else { to };
                    self.step(OpType::Broadcast, (from, to), part.len(), root);
                }
            }
            OpType::ReduceScatter if call.is_even() => self.whole(output.len())?,
            OpType::ReduceScatter => {
                let own = self.write(output)?;
                for (root, (part, _)) in parts {
                    let (from, to) = (self.read(part)?, if root == me { own } else { 0 });
                    self.step(OpType::Reduce, (from, to), part.len(), root);
                }
            }
            OpType::Gather | OpType::Scatter | OpType::AllToAll => self.pairwise()?,
            // The call's checks or `Arithmetic::of` have refused the rest.
            _ => return Err(Error::bug()),
        }
        Ok(())
    }

    /// One step, from all of the input to all of the output.
    fn whole(&mut self, len: usize) -> Result<()> {
        let (input, output) = self.call.locations();
        let from = self.read(input)?;
        let to = if output.address().is_none() && output.is_same(&input) {
            self.plan_copies(output, from, Direction::Unpack)?
        } else {
            self.write(output)?
        };
        self.step(self.call.op_type(), (from, to), len, self.call.peer().unwrap_or(0));
        Ok(())
    }

    fn pairwise(&mut self) -> Result<()> {
        let call = self.call;
        for peer in 0..call.rank_info().size {
            let (input, output) = call.parts(peer);
            let sent = call.count_to(peer).map_or(Location::default(), |_| input);
            let due = call.count_from(peer).map_or(Location::default(), |_| output);
            let (from, to) = (self.read(sent)?, self.write(due)?);
            if peer != call.rank_info().rank {
                self.step(OpType::Send, (from, 0), sent.len(), peer);
                self.step(OpType::Recv, (0, to), due.len(), peer);
            } else if from != to && !sent.is_empty() {
                self.plan.own_parts.push(Memcpy::Flat { to, from, len: sent.len() });
            }
        }
        Ok(())
    }

    /// Empty steps are left out, by every rank that would take part in them.
    fn step(&mut self, op_type: OpType, (send, recv): (usize, usize), len: usize, peer: Rank) {
        let Arithmetic { dtype, unit, operator } = self.arithmetic;
        let scales_alone = self.call.rank_info().size == 1 && operator.scales();
        let rest = if scales_alone { len % SINGLE_RANK_BLOCK } else { 0 };
        for (start, len) in [(0, len - rest), (len - rest, rest)] {
            if len > 0 {
                let (send, recv, count) = (send + start, recv + start, len / unit);
                self.plan.steps.push(Step { op_type, send, recv, count, dtype, operator, peer });
            }
        }
    }

    /// Where NCCL can read `bytes`.
    fn read(&mut self, bytes: Location<'_>) -> Result<usize> {
        match contiguous(bytes) {
            Some(address) if self.overlap == Overlap::None || bytes.is_empty() => Ok(address),
            _ => self.stage(bytes, Direction::Pack),
        }
    }

    /// Where NCCL can write `bytes`.
    fn write(&mut self, bytes: Location<'_>) -> Result<usize> {
        match contiguous(bytes) {
            Some(address) if self.overlap != Overlap::Output || bytes.is_empty() => Ok(address),
            _ => self.stage(bytes, Direction::Unpack),
        }
    }

    fn stage(&mut self, bytes: Location<'_>, direction: Direction) -> Result<usize> {
        let packed = self.scratch.take(bytes.len())?;
        self.plan_copies(bytes, packed, direction)
    }

    /// Plans the copies between `bytes` and the memory at `start`, and returns `start`.
    fn plan_copies(
        &mut self,
        bytes: Location<'_>,
        start: usize,
        direction: Direction,
    ) -> Result<usize> {
        let copies = match direction {
            Direction::Pack => &mut self.plan.packs,
            Direction::Unpack => &mut self.plan.unpacks,
        };
        add_copies(copies, bytes, self.call.dtype(), start, direction).map(|()| start)
    }
}

/// Adds the copies between `bytes` and the contiguous memory at `packed`.
pub(crate) fn add_copies(
    copies: &mut Vec<Memcpy>,
    bytes: Location<'_>,
    dtype: DType,
    mut packed: usize,
    direction: Direction,
) -> Result<()> {
    for buffer in bytes.buffers() {
        let (address, len) = (buffer.address().unwrap_or(0), buffer.len());
        copies.push(match (buffer.strides(), direction) {
            (Some(strides), _) => {
                Memcpy::Strided(Box::new(StridedCopy::new(&strides, dtype, packed, direction)?))
            }
            (None, Direction::Pack) => Memcpy::Flat { to: packed, from: address, len },
            (None, Direction::Unpack) => Memcpy::Flat { to: address, from: packed, len },
        });
        packed += len;
    }
    Ok(())
}

/// The address of bytes that are one stretch of memory, as the chunks of one tensor are.
fn contiguous(bytes: Location<'_>) -> Option<usize> {
    bytes.address().or_else(|| {
        let start = bytes.buffers().next()?.address()?;
        let follow = |end, next: Location<'_>| (next.address()? == end).then(|| end + next.len());
        bytes.buffers().try_fold(start, follow).map(|_| start)
    })
}
