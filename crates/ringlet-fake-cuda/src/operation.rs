//! What NCCL's kernels do. Every rank sends its whole input to all, and works out its own result.

use ringlet_kernels::{DType, ReduceOp, Reducer, Source};

use crate::link::{Channel, Link};
use crate::memory;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Function {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    Send,
    Recv,
}

/// A PREMUL_SUM factor, which is read as the operation's type.
#[derive(Clone, Debug)]
pub(crate) enum Factor {
    Host(Vec<u8>),
    Device(u64),
}

/// One call of NCCL, checked.
#[derive(Clone, Debug)]
pub(crate) struct Operation {
    pub(crate) function: Function,
    pub(crate) send: u64,
    pub(crate) recv: u64,
    /// In bytes.
    pub(crate) count: usize,
    pub(crate) dtype: DType,
    pub(crate) op: ReduceOp,
    pub(crate) factor: Option<Factor>,
    pub(crate) peer: usize,
    pub(crate) is_captured: bool,
}

impl Operation {
    pub(crate) fn is_message(&self) -> bool {
        matches!(self.function, Function::Send | Function::Recv)
    }

    /// The bytes that it reads and writes on this rank.
    fn extents(&self, link: &Link) -> (usize, usize) {
        let (count, at_root) = (self.count, usize::from(self.peer == link.rank) * self.count);
        match self.function {
            Function::AllReduce => (count, count),
            Function::Reduce => (count, at_root),
            Function::ReduceScatter => (count * link.size, count),
            Function::Broadcast => (at_root, count),
            Function::AllGather => (count, count * link.size),
            Function::Send => (count, 0),
            Function::Recv => (0, count),
        }
    }

    /// Whether its buffers overlap in any way but the one that NCCL calls in place.
    pub(crate) fn overlaps(&self, link: &Link) -> bool {
        let ((read, written), own) = (self.extents(link), (link.rank * self.count) as u64);
        let in_place = match self.function {
            Function::ReduceScatter => self.recv == self.send + own,
            Function::AllGather => self.send == self.recv + own,
            _ => self.send == self.recv,
        };
        let meet = self.send < self.recv + written as u64 && self.recv < self.send + read as u64;
        meet && !in_place && read > 0 && written > 0
    }

    /// Whether it reads or writes memory of a stream-ordered pool.
    pub(crate) fn uses_a_pool(&self, link: &Link) -> bool {
        let (read, written) = self.extents(link);
        let is_pooled = |address| memory::origin_of(address).is_some_and(|(_, pooled)| pooled);
        (read > 0 && is_pooled(self.send)) || (written > 0 && is_pooled(self.recv))
    }

    fn input(&self, link: &Link) -> Vec<u8> {
        let mut input = memory::read(self.send, self.extents(link).0);
        let factor = match &self.factor {
            None => return input,
            Some(Factor::Host(bytes)) => bytes.clone(),
            Some(Factor::Device(address)) => memory::read(*address, self.dtype.size()),
        };
        let factor = ringlet_kernels::to_f64(self.dtype, &factor).unwrap_or(f64::NAN);
        if let Ok(reducer) = Reducer::new(self.dtype, ReduceOp::PremulSum) {
            reducer.reduce(&mut input, &[Source::Destination], &[factor]);
        }
        input
    }

    /// `company` is the number of collectives in its group, which the ranks must share too.
    fn run_collective(&self, link: &Link, company: usize) -> Option<()> {
        // usage/cudagraph: being captured "must be uniform over all ranks".
        let Self { function, count, dtype, op, peer, is_captured, .. } = self;
        let claim = format!("{:?}", (function, count, dtype, op, peer, is_captured, company));
        let input = self.input(link);
        for rank in 0..link.size {
            link.post(rank, Channel::Collective, claim.as_bytes());
            link.post(rank, Channel::Collective, &input);
        }
        let mut inputs = Vec::new();
        for rank in 0..link.size {
            if link.receive(rank, Channel::Collective)? != claim.as_bytes() {
                return link.hang();
            }
            inputs.push(link.receive(rank, Channel::Collective)?);
        }
        let output = match self.function {
            Function::Broadcast => inputs.swap_remove(self.peer),
            Function::AllGather => inputs.concat(),
            Function::ReduceScatter => self.reduce(&inputs, link.rank * self.count)?,
            _ => self.reduce(&inputs, 0)?,
        };
        memory::write(self.recv, &output[..self.bytes_written(link)]);
        Some(())
    }

    /// NCCL 2.28's kernel for scaling on one rank rounds each block's share down, and then up to
    /// 16 bytes, which may not cover the output.
    fn bytes_written(&self, link: &Link) -> usize {
        let (due, unit) = (self.extents(link).1, self.dtype.size());
        if link.size > 1 || (self.op != ReduceOp::Avg && self.factor.is_none()) {
            return due;
        }
        let blocks = due.div_ceil(16 << 10).clamp(1, 32);
        due.min(blocks * (due / unit / blocks * unit).next_multiple_of(16))
    }

    fn reduce(&self, inputs: &[Vec<u8>], offset: usize) -> Option<Vec<u8>> {
        let parts: Vec<_> =
            inputs.iter().map(|input| Source::Bytes(&input[offset..][..self.count])).collect();
        let mut output = vec![0; self.count];
        Reducer::new(self.dtype, self.op).ok()?.reduce(&mut output, &parts, &[]);
        Some(output)
    }
}

/// Runs one group of operations. `None` means that it was stopped.
///
/// Its messages progress together, and a send ends only when it was received, as a large one does.
pub(crate) fn run(link: &Link, group: &[Operation]) -> Option<()> {
    let (mut messages, collectives): (Vec<_>, Vec<_>) =
        group.iter().partition(|one| one.is_message());
    for collective in &collectives {
        collective.run_collective(link, collectives.len())?;
    }
    for send in messages.iter().filter(|message| message.function == Function::Send) {
        link.post(send.peer, Channel::Message, &send.input(link));
    }
    while !messages.is_empty() {
        let (index, bytes) = link.wait(|mail| {
            messages.iter().enumerate().find_map(|(index, message)| {
                let sends = message.function == Function::Send;
                Some((
                    index,
                    mail.take(
                        message.peer,
                        if sends { Channel::Receipt } else { Channel::Message },
                    )?,
                ))
            })
        })?;
        let message = messages.remove(index);
        if message.function == Function::Recv {
            if bytes.len() != message.count {
                return link.hang();
            }
            memory::write(message.recv, &bytes);
            link.post(message.peer, Channel::Receipt, &[]);
        }
    }
    Some(())
}

/// Leaves garbage in every output, as an aborted kernel may.
pub(crate) fn spoil(link: &Link, group: &[Operation]) {
    for operation in group {
        memory::write(operation.recv, &vec![0xEE; operation.extents(link).1]);
    }
}
