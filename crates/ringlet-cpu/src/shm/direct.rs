//! Collectives that read the peers' buffers where they lie, and copy nothing through slots.
//!
//! Steps: a rank copies or adds the next piece of all that it is due, and then says so in a round.
//!   all_reduce cuts each segment into P slices. A rank adds its slice of segment k in place, and
//!   copies the peers' finished slices of segment k - 1.
//! Cost: a rank reads what it is due and writes its output, once each. all_reduce of S bytes reads
//!   S(2P - 1)/P and writes S.
//! Safe: a rank writes only its own memory, and nothing that a peer has yet to read. Its call ends
//!   with a round in which all say that they have read. Terms are added in rank order.

use std::thread;
use std::time::Duration;

use ringlet_call::{CollectiveArgs, Fold, OpType, ReduceOp, Reducer, Span, SpanMut, Terms};
use ringlet_work::{Monitor, Rank};

use super::rounds::{PerRank, Rounds, Stop, wrong_length};
use super::{LINE, Lane};
use crate::cache::cache_for;
use crate::remote::{Owner, Remote};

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
        OpType::Gather | OpType::Reduce if to != call.root => Span::default(),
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
        OpType::AllReduce => all_reduce(rounds, sum, call.output()),
        _ => reduce(rounds, sum, call),
    }
}

impl Sources<'_> {
    /// Says that this rank has read its pieces, and tells whether any rank has `more`.
    fn finish_round(&self, rounds: &mut Rounds<'_>, more: bool) -> Result<bool, Stop> {
        // Its call has failed, and the news of why is on its way.
        if let Some(peer) = rounds.peers().find(|&peer| self.owners[peer].has_withdrawn()) {
            loop {
                thread::sleep(rounds.monitor.blocked(&[peer])?.min(Duration::from_millis(1)));
            }
        }
        rounds.publish(more);
        rounds.wait()
    }
}

fn copy(
    rounds: &mut Rounds<'_>,
    call: &CollectiveArgs<'_>,
    sources: &Sources<'_>,
) -> Result<(), Stop> {
    let (me, size, cache) = (rounds.rank(), rounds.size(), cache_for(call));
    // Rounds only show progress here, and let a call be aborted.
    let step = 16 * rounds.layout().common;
    let longest = (0..size).map(|rank| received_from(call, me, rank).len()).max().unwrap_or(0);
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

impl Sum<'_, '_> {
    /// Reduces `own` with the peers' bytes from `offset` on.
    fn add(&mut self, own: Span<'_>, offset: usize, output: SpanMut<'_>) -> Result<(), Stop> {
        if own.is_empty() {
            return Ok(());
        }
        let remotes = self.sources.remotes.iter().flatten();
        let others = remotes.map(|remote| remote.window(offset, own.len()).bytes());
        let others: PerRank<_> = others.collect::<Option<_>>().ok_or_else(wrong_length)?;
        let terms = Terms { own, own_position: self.me, others: &others, factors: &self.factors };
        self.fold.run(self.reducer, terms, Some(output), None);
        Ok(())
    }
}

/// reduce_scatter, and reduce, in which only the root has terms.
fn reduce(
    rounds: &mut Rounds<'_>,
    mut sum: Sum<'_, '_>,
    call: &CollectiveArgs<'_>,
) -> Result<(), Stop> {
    let (own, step) = (sent_to(call, sum.me, sum.me), 4 * rounds.layout().common);
    for offset in (0..).step_by(step) {
        sum.add(own.window(offset, step), offset, call.output().window(offset, step))?;
        if !sum.sources.finish_round(rounds, own.len() > offset + step)? {
            break;
        }
    }
    Ok(())
}

fn all_reduce(
    rounds: &mut Rounds<'_>,
    mut sum: Sum<'_, '_>,
    tensor: SpanMut<'_>,
) -> Result<(), Stop> {
    let (me, size, len) = (rounds.rank(), rounds.size(), tensor.len());
    // A segment stays in the cache from one round to the next.
    let segments = len.div_ceil(rounds.layout().common * size).max(1);
    let width = len.div_ceil(segments * size).next_multiple_of(LINE);
    let start = |segment: usize, rank: Rank| (segment * size + rank) * width;
    for round in 0..=segments {
        for peer in (me + 1..size).chain(0..me).filter(|_| round > 0) {
            let offset = start(round - 1, peer);
            let result = sum.sources.remotes[peer].and_then(|it| it.window(offset, width).bytes());
            tensor.window(offset, width).write(result.unwrap_or_default());
        }
        let slice = tensor.window(start(round, me), width);
        sum.add(slice.read_only(), start(round, me), slice)?;
        sum.sources.finish_round(rounds, false)?;
    }
    Ok(())
}
