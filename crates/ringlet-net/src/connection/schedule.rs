//! Which stream gets the next piece: the one that would deliver it first, by its backlog and the
//! rate at which that has drained. It owns no socket or clock.
//!
//! The receiver reads in order, so one late piece holds up all. A slow stream therefore gets short
//! pieces, and few.

use super::piece::{PRIMARY, StreamId};

/// It fits a receiver's first window, so that it can arrive while another is being read.
const USUAL_PIECE: usize = 64 << 10;
const SHORTEST_PIECE: usize = 8 << 10;
/// Each piece costs system calls, so one on a fast stream lasts this many seconds, up to a limit.
const PIECE_TIME: f64 = 200e-6;
const LONGEST_PIECE: usize = 256 << 10;
/// So little may be waiting for nothing but a delayed acknowledgement.
const SLACK: usize = 4 << 10;
/// The seconds of sending that a rate is the average of.
const MEMORY: f64 = 0.05;
/// The seconds of sending in which the rate of a stream that gets nothing doubles, so that one
/// which has recovered is tried again.
const RECOVERY: f64 = 1.0;

pub(super) struct Schedule {
    /// The primary is first.
    flows: Vec<Flow>,
    /// Where the search begins, so that equal streams take turns.
    turn: usize,
}

struct Flow {
    id: StreamId,
    /// The bytes not acknowledged at the last sample, and those written since.
    backlog: usize,
    /// The bytes drained and the seconds that took, in both of which the past fades.
    bytes: f64,
    seconds: f64,
}

impl Flow {
    /// The first sample outweighs the guess at its `rate`.
    fn new(id: StreamId, rate: f64) -> Self {
        let bytes = SHORTEST_PIECE as f64;
        Self { id, backlog: 0, bytes, seconds: bytes / rate }
    }

    fn rate(&self) -> f64 {
        self.bytes / self.seconds
    }

    /// Returns the bytes that have drained.
    fn sample(&mut self, backlog: usize, elapsed: f64) -> usize {
        let drained = self.backlog.saturating_sub(backlog);
        self.backlog = backlog;
        // One that ran dry was faster than it was thought to be, by who knows how much.
        let busy = match backlog > SLACK {
            true => elapsed,
            false => elapsed.min(drained as f64 / (4.0 * self.rate())),
        };
        let kept = (-busy.min(MEMORY) / MEMORY).exp();
        self.bytes = (self.bytes * kept + drained as f64).max(1.0);
        self.seconds = self.seconds * kept + busy;
        drained
    }
}

impl Schedule {
    pub(super) fn new() -> Self {
        Self { flows: vec![Flow::new(PRIMARY, USUAL_PIECE as f64 / PIECE_TIME)], turn: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.flows.len()
    }

    /// Uses these extra streams from now on. A new one is taken to be as fast as the best.
    pub(super) fn set_extras(&mut self, ids: &[StreamId]) {
        let best = self.best_rate();
        self.flows.retain(|flow| flow.id == PRIMARY || ids.contains(&flow.id));
        for &id in ids {
            if self.flows.iter().all(|flow| flow.id != id) {
                self.flows.push(Flow::new(id, best));
            }
        }
    }

    pub(super) fn note_written(&mut self, id: StreamId, bytes: usize) {
        if let Some(flow) = self.flows.iter_mut().find(|flow| flow.id == id) {
            flow.backlog += bytes;
        }
    }

    /// Takes each stream's backlog, `elapsed` seconds after the last. Returns the bytes that have
    /// drained, if the network had some to send all that time.
    pub(super) fn sample(
        &mut self,
        backlog: impl Fn(StreamId) -> usize,
        elapsed: f64,
    ) -> Option<usize> {
        let best = self.best_rate();
        let drained = self.flows.iter_mut().map(|it| it.sample(backlog(it.id), elapsed)).sum();
        self.flows.iter().any(|flow| flow.backlog > SLACK).then_some(())?;
        for flow in self.flows.iter_mut().filter(|it| it.backlog <= SLACK && it.rate() < best) {
            flow.seconds /= (elapsed.min(MEMORY) / RECOVERY).exp2();
        }
        Some(drained)
    }

    /// Takes each stream's backlog after a time of which nothing is known.
    pub(super) fn resume(&mut self, backlog: impl Fn(StreamId) -> usize) {
        self.flows.iter_mut().for_each(|flow| flow.backlog = backlog(flow.id));
    }

    /// The stream for the piece that follows one of `len` bytes on `last`.
    pub(super) fn choose(&mut self, last: StreamId, len: usize) -> StreamId {
        let best = self.best_rate();
        let delivered = |flow: &Flow| {
            let before = flow.backlog + if flow.id == last { len } else { 0 };
            (before + piece_len(flow.rate(), best)) as f64 / flow.rate()
        };
        self.turn = (self.turn + 1) % self.flows.len();
        let flows = self.flows[self.turn..].iter().chain(&self.flows[..self.turn]);
        flows.min_by(|a, b| delivered(a).total_cmp(&delivered(b))).map_or(PRIMARY, |flow| flow.id)
    }

    /// The length of a piece on that stream.
    pub(super) fn piece_len(&self, id: StreamId) -> usize {
        let flow = self.flows.iter().find(|flow| flow.id == id);
        flow.map_or(SHORTEST_PIECE, |flow| piece_len(flow.rate(), self.best_rate()))
    }

    fn best_rate(&self) -> f64 {
        self.flows.iter().map(Flow::rate).fold(1.0, f64::max)
    }
}

/// Rates are noisy, so half the best counts as the best.
fn piece_len(rate: f64, best: f64) -> usize {
    let at_best = ((best * PIECE_TIME) as usize).clamp(USUAL_PIECE, LONGEST_PIECE);
    ((2.0 * rate / best * at_best as f64) as usize).clamp(SHORTEST_PIECE, at_best)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends to streams that drain at these rates for a second, with 2 MiB on its way that the
    /// receiver has not read in order. Returns the share of their sum that arrives.
    fn share_filled(schedule: &mut Schedule, rates: &[f64]) -> f64 {
        const STEP: f64 = 500e-6;
        schedule.set_extras(&Vec::from_iter(1..rates.len() as StreamId));
        // When each stream will have drained, and when each piece arrives.
        let (mut free_at, mut pieces) = (vec![0.0; rates.len()], Vec::<(f64, usize)>::new());
        let mut arrived = 0;
        for now in (0..2000).map(|step| f64::from(step) * STEP) {
            let backlog = |id| ((free_at[id as usize] - now) * rates[id as usize]) as usize;
            schedule.sample(backlog, STEP);
            let read = pieces.iter().take_while(|piece| piece.0 <= now).count();
            arrived += pieces.drain(..read).map(|piece| piece.1).sum::<usize>();
            while pieces.iter().map(|piece| piece.1).sum::<usize>() < 2 << 20 {
                let id = schedule.choose(PRIMARY, 0);
                let (len, free_at) = (schedule.piece_len(id), &mut free_at[id as usize]);
                *free_at = free_at.max(now) + len as f64 / rates[id as usize];
                schedule.note_written(id, len);
                pieces.push((*free_at, len));
            }
        }
        arrived as f64 / rates.iter().sum::<f64>()
    }

    #[test]
    fn slow_streams_do_not_set_the_pace_wherever_they_are() {
        for slow in [0, 3] {
            let rates = Vec::from_iter((0..16).map(|id| if id % 4 == slow { 3e6 } else { 25e6 }));
            let share = share_filled(&mut Schedule::new(), &rates);
            assert!(share > 0.8, "{share}");
        }
    }

    #[test]
    fn a_stream_that_has_recovered_is_used_again() {
        let mut schedule = Schedule::new();
        share_filled(&mut schedule, &[100e6, 100e3]);
        let shares = [(); 8].map(|()| share_filled(&mut schedule, &[100e6, 100e6]));
        assert!(shares[7] > 0.9, "{shares:?}");
    }
}
