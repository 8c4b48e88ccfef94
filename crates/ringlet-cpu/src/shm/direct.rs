//! Collectives that use the peers' buffers where they lie, and copy nothing through slots.
//!
//! Steps: a rank copies or adds the next piece of all that it is due, and then says so in a round.
//!   In all_reduce and reduce each rank adds one slice of all tensors, and stores the sums in each
//!   that wants them while their lines are in its cache. A peer may not write a tensor's ends, which
//!   share their pages with other data. Its owner adds those, and stores them after the last round.
//! Cost: a rank reads what it is due and writes its output, once each. In all_reduce of S bytes it
//!   reads S and writes S, and no other rank touches those lines.
//! Safe: no byte is written that another rank reads or writes in the call. The call ends with a
//!   round in which all say that they are done. Terms are added in rank order.
#![allow(unsafe_code)]

use std::ops::Range;
use std::thread;
use std::time::Duration;

use ringlet_call::{Cache, CollectiveArgs, Fold, OpType, ReduceOp, Reducer, Span, SpanMut, Terms};
use ringlet_sys::memory::whole_pages;
use ringlet_work::{Monitor, Rank};

use super::rounds::{PerRank, Rounds, Stop, wrong_length};
use super::{LINE, Lane};
use crate::cache::cache_for_copy;
use crate::remote::{Owner, Remote};

/// Sums are passed on while they are in the first-level cache.
const BLOCK: usize = 16 << 10;

/// What each rank has exposed to this one.
pub(super) struct Sources<'a> {
    /// None of this rank, or where nothing is due.
    pub(super) remotes: PerRank<Option<Remote<'a>>>,
    pub(super) owners: &'a [Owner],
}

/// What `from` sends to `to`, as `from` passed it.
pub(super) fn sent_to<'a>(call: &CollectiveArgs<'a>, from: Rank, to: Rank) -> Span<'a> {
    match call.op_type {
        OpType::Broadcast if from != call.root || to == from => Span::default(),
        OpType::Scatter if from != call.root => Span::default(),
        OpType::Gather if to != call.root => Span::default(),
        OpType::Scatter | OpType::AllToAll | OpType::ReduceScatter => call.inputs[to],
        _ => call.input(),
    }
}

/// In a call that only copies, where `to` keeps what `from` sends it.
fn received_from<'a>(call: &CollectiveArgs<'a>, to: Rank, from: Rank) -> SpanMut<'a> {
    match call.op_type {
        OpType::Broadcast | OpType::Scatter if from != call.root => Span::default(),
        OpType::Broadcast if to == from => Span::default(),
        OpType::Gather if to != call.root => Span::default(),
        OpType::Broadcast | OpType::Scatter => call.output(),
        _ => call.outputs[from],
    }
}

/// The bytes that `to` reads of `from`.
pub(super) fn due_from(call: &CollectiveArgs<'_>, to: Rank, from: Rank) -> usize {
    match call.reducer {
        Some(_) => sent_to(call, to, to).len(),
        None => received_from(call, to, from).len(),
    }
}

pub(super) fn run(
    lane: &mut Lane,
    call: &CollectiveArgs<'_>,
    sources: &Sources<'_>,
    monitor: &mut dyn Monitor,
) -> Result<(), Stop> {
    let (rounds, fold) = (&mut Rounds::new(&mut lane.slots, call, monitor), &mut lane.fold);
    let Some(reducer) = &call.reducer else { return copy(rounds, call, sources) };
    // The factors come with a round, and a further lane has had none in this call.
    if reducer.op() == ReduceOp::PremulSum {
        rounds.barrier()?;
    }
    let sum = Sum { fold, reducer, sources, factors: rounds.factors(), me: rounds.rank() };
    match call.op_type {
        OpType::ReduceScatter => reduce_scatter(rounds, sum, call),
        _ => all_reduce(rounds, sum, call),
    }
}

impl Sources<'_> {
    /// Fails if some peer has withdrawn its buffers, once the news of why has come.
    fn check(&self, rounds: &mut Rounds<'_>) -> Result<(), Stop> {
        if let Some(peer) = rounds.peers().find(|&peer| self.owners[peer].has_withdrawn()) {
            loop {
                thread::sleep(rounds.monitor.blocked(&[peer])?.min(Duration::from_millis(1)));
            }
        }
        Ok(())
    }

    /// Says that this rank is done with its pieces, and tells whether any rank has `more`.
    fn finish_round(&self, rounds: &mut Rounds<'_>, more: bool) -> Result<bool, Stop> {
        self.check(rounds)?;
        // Its rounds are too long to look for an abort only once in many.
        if more {
            rounds.monitor.blocked(&[])?;
            rounds.monitor.resumed();
        }
        rounds.publish(more);
        rounds.wait()
    }
}

/// The bytes of a part between two rounds, which only show progress and let a call be aborted.
fn step(rounds: &Rounds<'_>) -> usize {
    16 * rounds.layout().common
}

fn copy(
    rounds: &mut Rounds<'_>,
    call: &CollectiveArgs<'_>,
    sources: &Sources<'_>,
) -> Result<(), Stop> {
    let (me, size, step) = (rounds.rank(), rounds.size(), step(rounds));
    let lens = (0..size).map(|rank| received_from(call, me, rank).len());
    let (longest, written) = (lens.clone().max().unwrap_or(0), lens.sum());
    let cache = cache_for_copy(written);
    for offset in (0..).step_by(step) {
        let piece = |rank| received_from(call, me, rank).window(offset, step);
        // Each begins with its next neighbour, so that they do not all pin one process's pages.
        for peer in (me + 1..size).chain(0..me) {
            let remote = sources.remotes[peer].map(|remote| remote.window(offset, step));
            if remote.is_some_and(|remote| !remote.copy_to(cache, piece(peer))) {
                rounds.publish_restart();
                return rounds.wait().map(drop);
            }
        }
        piece(me).copy_from(cache, sent_to(call, me, me).window(offset, step));
        if !sources.finish_round(rounds, longest > offset + step)? {
            break;
        }
    }
    Ok(())
}

struct Sum<'a, 's> {
    fold: &'a mut Fold,
    reducer: &'a Reducer,
    sources: &'a Sources<'s>,
    factors: PerRank<f64>,
    me: Rank,
}

impl<'s> Sum<'_, 's> {
    /// Reduces `own` with the peers' bytes from `offset` on.
    fn add(&mut self, own: Span<'_>, offset: usize, output: SpanMut<'_>) -> Result<(), Stop> {
        if own.is_empty() {
            return Ok(());
        }
        let others = &self.others(offset, own.len(), None)?;
        let terms = Terms { own, own_position: self.me, others, factors: &self.factors };
        self.fold.run(self.reducer, terms, Some(output), None);
        Ok(())
    }

    /// The same, and over the bytes of one peer, which has lent them.
    fn add_over(
        &mut self,
        own: Span<'_>,
        offset: usize,
        output: Option<SpanMut<'_>>,
        (peer, lent): (Rank, &mut [u8]),
    ) -> Result<(), Stop> {
        let others = &self.others(offset, own.len(), Some(peer))?;
        let own_position = self.me - usize::from(peer < self.me);
        let terms = Terms { own, own_position, others, factors: &self.factors };
        self.fold.run_over(self.reducer, terms, output, (peer, lent));
        Ok(())
    }

    fn others(
        &self,
        offset: usize,
        len: usize,
        but: Option<Rank>,
    ) -> Result<PerRank<&'s [u8]>, Stop> {
        let remotes =
            self.sources.remotes.iter().enumerate().filter(|&(rank, _)| Some(rank) != but);
        let others = remotes.filter_map(|(_, remote)| Some((*remote)?.window(offset, len).bytes()));
        others.collect::<Option<_>>().ok_or_else(wrong_length)
    }
}

fn reduce_scatter(
    rounds: &mut Rounds<'_>,
    mut sum: Sum<'_, '_>,
    call: &CollectiveArgs<'_>,
) -> Result<(), Stop> {
    let (own, step) = (sent_to(call, sum.me, sum.me), step(rounds));
    for offset in (0..).step_by(step) {
        sum.add(own.window(offset, step), offset, call.output().window(offset, step))?;
        if !sum.sources.finish_round(rounds, own.len() > offset + step)? {
            break;
        }
    }
    Ok(())
}

/// Whether the tensor of `rank` gets the result of an all_reduce or a reduce, from its peers.
pub(super) fn is_written(call: &CollectiveArgs<'_>, rank: Rank) -> bool {
    call.op_type == OpType::AllReduce || (call.op_type == OpType::Reduce && rank == call.root)
}

/// The bytes of a tensor that peers may write on every rank.
fn middle(tensor: Span<'_>, sources: &Sources<'_>) -> Range<usize> {
    let address = tensor.address().unwrap_or(0);
    let own = whole_pages(address..address + tensor.len());
    let all = sources.remotes.iter().flatten().map(|remote| remote.writable());
    let all = all.fold(own.start - address..own.end - address, |a, b| {
        a.start.max(b.start)..a.end.min(b.end)
    });
    Some(all.start.next_multiple_of(LINE)..all.end / LINE * LINE)
        .filter(|it| !it.is_empty())
        .unwrap_or(0..0)
}

fn all_reduce(
    rounds: &mut Rounds<'_>,
    mut sum: Sum<'_, '_>,
    call: &CollectiveArgs<'_>,
) -> Result<(), Stop> {
    let (me, sources, tensor) = (sum.me, sum.sources, call.input());
    let middle = middle(tensor, sources);
    let (head, tail) = (tensor.window(0, middle.start), tensor.window(middle.end, usize::MAX));
    let wants_result = is_written(call, me);
    let mut ends = vec![0; if wants_result { head.len() + tail.len() } else { 0 }];
    let mut tail_sums = Span::of_mut(&mut ends);
    let head_sums = tail_sums.take(head.len());
    if wants_result {
        sum.add(head, 0, head_sums)?;
        sum.add(tail, middle.end, tail_sums)?;
    }

    // One peer's sums are stored in the pass that adds them. The rest are copied from this rank's.
    let mut takers = (me + 1..rounds.size()).chain(0..me).filter(|&peer| is_written(call, peer));
    let (nearest, further): (_, PerRank<_>) = (takers.next(), takers.collect());
    // A peer that withdrew before all had come counts on nobody writing.
    sources.check(rounds)?;
    let width = middle.len().div_ceil(rounds.size()).next_multiple_of(LINE);
    let mut offset = middle.start + me * width;
    let (mut slice, mut more) =
        (tensor.window(offset, width.min(middle.end.saturating_sub(offset))), true);
    while more {
        let mut piece = slice.take(step(rounds));
        while !piece.is_empty() {
            let own = piece.take(if further.is_empty() { usize::MAX } else { BLOCK });
            let lent = |peer: Rank| {
                let remote = sources.remotes[peer].map(|it| it.window(offset, own.len()));
                // SAFETY: the bytes are of this rank's slice. Each is dropped before the next is made.
                remote.and_then(|it| unsafe { it.bytes_mut() }).ok_or_else(wrong_length)
            };
            let sums = wants_result.then(|| call.output().window(offset, own.len()));
            match nearest {
                Some(peer) => sum.add_over(own, offset, sums, (peer, lent(peer)?))?,
                None => sum.add(own, offset, sums.unwrap_or_default())?,
            }
            for &peer in &further {
                own.read(lent(peer)?);
            }
            offset += own.len();
        }
        more = sources.finish_round(rounds, !slice.is_empty())?;
    }
    if wants_result {
        call.output().window(0, head.len()).copy_from(Cache::Keep, head_sums.read_only());
        call.output().window(middle.end, tail.len()).copy_from(Cache::Keep, tail_sums.read_only());
    }
    Ok(())
}
