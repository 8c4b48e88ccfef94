//! A call as the user made it, and the checks that it passes before anything is sent.

use std::borrow::Cow;

use ringlet_kernels::{DType, ReduceOp, Reducer, identity};
use ringlet_work::{Error, Rank, Result};

use crate::op_type::Arity;
use crate::side::Side;
use crate::{Buffer, Call, Device, Factor, OpType};

/// A rank's place in its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankInfo {
    /// This rank.
    pub rank: Rank,
    /// The number of ranks.
    pub size: usize,
}

/// A function of some front end: its operation, and what it calls its arguments, for errors to name.
#[derive(Clone, Debug)]
pub struct OpSpec {
    /// What the function does.
    pub op_type: OpType,
    /// The argument that is written.
    pub output: Cow<'static, str>,
    /// The argument that is read.
    pub input: Cow<'static, str>,
    /// The argument that names the root or the peer.
    pub peer: Cow<'static, str>,
}

/// The arrays on one side of a call.
#[derive(Default)]
pub enum Operand {
    /// None.
    #[default]
    Absent,
    /// One array; where the call has a part for each rank, it is cut evenly.
    Whole(Buffer),
    /// One array, cut along its first dimension into these numbers of rows.
    Split(Buffer, Vec<i64>),
    /// An array for each rank.
    List(Vec<Buffer>),
    /// For each part, the buffers that make it up, end to end.
    Joined(Vec<Vec<Buffer>>),
    /// As an input: the output's array, read and then overwritten.
    InPlace,
}

/// A call's arguments, unchecked. Those that its operation has no use for on this rank are ignored.
#[derive(Default)]
pub struct CallArgs {
    /// What is written.
    pub output: Operand,
    /// What is read.
    pub input: Operand,
    /// The reduce op; SUM if absent.
    pub op: Option<ReduceOp>,
    /// This rank's factor for PREMUL_SUM.
    pub factor: Option<Factor>,
    /// The root, or the other end of a message. Absent on a receive, it means any rank.
    pub peer: Option<i64>,
    /// Matches a send to its receive. On a collective, one more thing that ranks must agree on.
    pub tag: i64,
}

impl CallArgs {
    /// Checks all that one rank can check alone.
    pub fn check(mut self, spec: &OpSpec, rank_info: RankInfo) -> Result<Call> {
        let mut call = None;
        self.check_into(spec, rank_info, &mut call)?;
        call.ok_or_else(Error::bug)
    }

    /// As [`check`](Self::check), but the arrays are taken out and the call is made in `place`,
    /// which is left empty by an error.
    #[inline(always)]
    pub fn check_into(
        &mut self,
        spec: &OpSpec,
        rank_info: RankInfo,
        place: &mut Option<Call>,
    ) -> Result<()> {
        let call = place.insert(Call::blank(spec.op_type, rank_info));
        Checker { spec, rank_info, call, first: None }.fill(self).inspect_err(|_| *place = None)
    }
}

/// Fills in a call where it lies: moving one costs as much as checking it.
struct Checker<'a> {
    spec: &'a OpSpec,
    rank_info: RankInfo,
    call: &'a mut Call,
    /// The name of the first array, whose type and device all others must have.
    first: Option<&'a str>,
}

/// Which side of the call an operand is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Read,
    Write,
}

impl<'a> Checker<'a> {
    fn fill(&mut self, request: &mut CallArgs) -> Result<()> {
        let OpSpec { op_type, output, input, .. } = self.spec;
        self.call.tag = request.tag;
        self.call.peer = self.peer(request.peer)?;
        let (reads, writes) =
            op_type.arity(op_type.is_rooted() && self.call.peer == Some(self.rank_info.rank));
        match &mut request.input {
            Operand::InPlace if writes == Arity::None => {
                self.operand(&mut request.output, reads, output, Access::Read)?;
            }
            Operand::InPlace => {
                self.operand(&mut request.output, writes, output, Access::Write)?;
                if reads != Arity::None {
                    self.call.input = self.call.output.clone();
                }
            }
            operand => {
                self.operand(operand, reads, input, Access::Read)?;
                self.operand(&mut request.output, writes, output, Access::Write)?;
            }
        }
        if op_type.moves_objects() {
            self.call.dtype = DType::OBJECT;
        }
        if op_type.reduces() {
            let op = request.op.unwrap_or(ReduceOp::Sum);
            self.call.reducer = Some(self.reducer(self.call.dtype, op)?);
            if op_type.is_scan() {
                self.check_scan(op)?;
            }
            if op == ReduceOp::PremulSum {
                self.call.factor = self.factor(request.factor.take(), self.call.device)?;
            }
        }
        self.own_part()?;
        self.call.check_overlap().map_err(|complaint| self.refuse(output, complaint))
    }

    fn side(&mut self, access: Access) -> &mut Side {
        match access {
            Access::Read => &mut self.call.input,
            Access::Write => &mut self.call.output,
        }
    }

    #[cold]
    fn refuse(&self, argument: &str, complaint: impl std::fmt::Display) -> Error {
        Error::Value(format!("{}: `{argument}` {complaint}", self.spec.op_type))
    }

    fn peer(&self, peer: Option<i64>) -> Result<Option<Rank>> {
        let (op_type, last) = (self.spec.op_type, self.rank_info.size - 1);
        match peer {
            _ if !op_type.is_rooted() && !op_type.is_message() => Ok(None),
            None if op_type.is_message() && !op_type.is_send() => Ok(None),
            None => Err(self.refuse(&self.spec.peer, "is missing")),
            Some(peer) => match Rank::try_from(peer) {
                Ok(rank) if rank <= last => Ok(Some(rank)),
                _ => Err(self.refuse(
                    &self.spec.peer,
                    format!("is {peer}, but this group's ranks are 0 to {last}"),
                )),
            },
        }
    }

    fn operand(
        &mut self,
        from: &mut Operand,
        arity: Arity,
        name: &'a str,
        access: Access,
    ) -> Result<()> {
        let size = self.rank_info.size;
        match (arity, std::mem::take(from)) {
            (Arity::None, _) => {}
            (Arity::One, Operand::Whole(buffer)) => self.admit(buffer, name, access)?,
            (Arity::PerRank, Operand::Whole(buffer)) => {
                let count = buffer.count();
                if count % size != 0 {
                    let complaint = format!(
                        "has {count} elements, which {size} ranks cannot share evenly; \
                         pass a multiple of {size}"
                    );
                    return Err(self.refuse(name, complaint));
                }
                self.admit(buffer, name, access)?;
                self.side(access).cut_evenly(size);
            }
            (Arity::PerRank, Operand::Split(buffer, rows)) => {
                self.check_split(&buffer, &rows, name)?;
                let row_bytes = buffer.piece.len.checked_div(buffer.rows).unwrap_or(0);
                self.admit(buffer, name, access)?;
                self.side(access).cut(rows.iter().map(|&rows| rows as usize * row_bytes));
            }
            (Arity::PerRank, Operand::List(buffers)) => {
                if buffers.len() != size {
                    let complaint = format!(
                        "has {} entries, but needs one for each of the group's {size} ranks",
                        buffers.len()
                    );
                    return Err(self.refuse(name, complaint));
                }
                self.side(access).cut(buffers.iter().map(|buffer| buffer.piece.len));
                for buffer in buffers {
                    self.admit(buffer, name, access)?;
                }
            }
            (_, Operand::Joined(parts)) => {
                if parts.len() != if arity == Arity::One { 1 } else { size } {
                    return Err(self.refuse(name, format!("cannot have {} parts", parts.len())));
                }
                if arity == Arity::PerRank {
                    let len = |part: &Vec<Buffer>| part.iter().map(|it| it.piece.len).sum();
                    self.side(access).cut(parts.iter().map(len));
                }
                for buffer in parts.into_iter().flatten() {
                    self.admit(buffer, name, access)?;
                }
            }
            (_, Operand::Absent | Operand::InPlace) => {
                return Err(self.refuse(name, format!("is needed on rank {}", self.rank_info.rank)));
            }
            (Arity::One, _) => return Err(self.refuse(name, "must be one array, not a list")),
        }
        Ok(())
    }

    fn check_split(&self, buffer: &Buffer, rows: &[i64], name: &str) -> Result<()> {
        let total = rows.iter().try_fold(0usize, |sum, &n| sum.checked_add(n.try_into().ok()?));
        if rows.len() == self.rank_info.size && total == Some(buffer.rows) {
            return Ok(());
        }
        let complaint = format!(
            "is {rows:?}, but must be {} sizes, none negative, that add up to the {} rows of \
             `{name}`",
            self.rank_info.size, buffer.rows
        );
        Err(self.refuse(&format!("{name}_split_sizes"), complaint))
    }

    #[inline]
    fn admit(&mut self, buffer: Buffer, name: &'a str, access: Access) -> Result<()> {
        let first = *self.first.get_or_insert_with(|| {
            (self.call.dtype, self.call.device) = (buffer.dtype, buffer.device);
            name
        });
        let Call { dtype, device, .. } = *self.call;
        if buffer.dtype != dtype {
            return Err(Error::Type(format!(
                "{}: `{name}` holds {}, but `{first}` holds {dtype}; convert them to one type",
                self.spec.op_type, buffer.dtype
            )));
        }
        if buffer.device != device {
            let complaint = format!(
                "is on {}, but `{first}` is on {device}; move them to one device",
                buffer.device
            );
            return Err(self.refuse(name, complaint));
        }
        if access == Access::Write && !buffer.writable {
            let complaint = match buffer.dtype {
                DType::Opaque { .. } => {
                    "is read-only, or a view of only some fields of its records; pass a writable \
                     array, such as its `copy()`"
                }
                _ => "is read-only; pass a writable array",
            };
            return Err(self.refuse(name, complaint));
        }
        if self.side(access).len + buffer.piece.len > isize::MAX as usize {
            return Err(self.refuse(name, "has more bytes than any memory holds"));
        }
        self.side(access).push(buffer.piece);
        self.call.owners.push(buffer.owner);
        Ok(())
    }

    fn reducer(&self, dtype: DType, op: ReduceOp) -> Result<Reducer> {
        Reducer::new(dtype, op)
            .map_err(|why| Error::Type(format!("{}: bad `op`: {why}", self.spec.op_type)))
    }

    fn check_scan(&self, op: ReduceOp) -> Result<()> {
        let Call { op_type, dtype, device, .. } = *self.call;
        if device != Device::Cpu {
            let complaint = format!("is on {device}, but NCCL has no scan; copy it to the host");
            return Err(self.refuse(&self.spec.output, complaint));
        }
        if matches!(op, ReduceOp::Avg | ReduceOp::PremulSum) {
            return Err(self.refuse("op", format!("cannot be {op}; take the sum, and scale it")));
        }
        if op_type == OpType::ExclusiveScan && identity(dtype, op).is_none() {
            let complaint = format!("has no identity in {dtype} for rank 0; use a wider type");
            return Err(self.refuse("op", complaint));
        }
        Ok(())
    }

    fn factor(&self, factor: Option<Factor>, device: Device) -> Result<Factor> {
        match factor {
            None => Err(self.refuse("op", "is PREMUL_SUM with no factor; give it one")),
            Some(Factor::Tensor(buffer)) if buffer.count() != 1 => {
                let count = buffer.count();
                Err(self.refuse("op", format!("has a factor of {count} elements; pass one")))
            }
            Some(Factor::Tensor(buffer)) if buffer.device != device => {
                let complaint = format!("has a factor on {}; move it to {device}", buffer.device);
                Err(self.refuse("op", complaint))
            }
            Some(Factor::Tensor(buffer))
                if !buffer.dtype.is_float() && !buffer.dtype.is_integer() =>
            {
                let dtype = buffer.dtype;
                Err(self.refuse("op", format!("has a factor of {dtype}; pass a real number")))
            }
            Some(factor) => Ok(factor),
        }
    }

    /// What this rank passes to itself must have one size on both sides.
    fn own_part(&self) -> Result<()> {
        let call = &*self.call;
        let Some((input, output)) = call.own_parts() else { return Ok(()) };
        if input.len() == output.len() {
            return Ok(());
        }
        let complaint = format!(
            "has room for {} elements from this rank (rank {} of {}), but `{}` gives it {}",
            call.count_of(output),
            self.rank_info.rank,
            self.rank_info.size,
            self.spec.input,
            call.count_of(input)
        );
        Err(self.refuse(&self.spec.output, complaint))
    }
}
