//! Spreads large sends over streams: measures them, asks for more, and plans each piece.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::extras::{Extras, Outgoing};
use super::growth::{Growth, Sample};
use super::piece::{PRIMARY, StreamId};
use super::schedule::Schedule;
use crate::Stream;

/// A sample is a system call for each stream.
const SAMPLE_INTERVAL: Duration = Duration::from_micros(500);
/// How soon streams that have not come are asked for again, and by a route that has given none.
const DIAL_INTERVAL: Duration = Duration::from_secs(1);
const ROUTE_INTERVAL: Duration = Duration::from_secs(10);

/// The most that the kernel holds unsent on an extra stream. If it took megabytes, they could not
/// be given to a faster stream, and would drain with nobody there to time them.
pub(super) const UNSENT: u32 = 128 << 10;

/// What a connection needs to have more streams than one.
pub struct Striping {
    /// Where they come to.
    pub extras: Arc<Extras>,
    /// Asks for a stream by a route. It may never come.
    pub dial: Box<dyn Fn(StreamId, usize) + Send>,
    /// How many ways there may be to the peer. The primary stream has taken route 0.
    pub routes: usize,
    /// How many streams to send on; by default, as many as help.
    pub count: Option<usize>,
}

pub(super) struct Striper {
    striping: Striping,
    schedule: Schedule,
    growth: Growth,
    /// The number of streams that the schedule was last fitted to.
    fitted: usize,
    /// When the backlogs were last sampled, while a large send may be draining.
    sampled: Option<Instant>,
    /// How long the thread has spent moving the connection's bytes since then.
    worked: Duration,
    is_within_send: bool,
    last_id: StreamId,
    next_dial: Option<Instant>,
    next_route_trial: Option<Instant>,
}

impl Striper {
    pub(super) fn new(striping: Striping) -> Self {
        let (schedule, growth) = (Schedule::new(), Growth::new(striping.count, striping.routes));
        let (fitted, sampled, is_within_send, next_dial, next_route_trial) = Default::default();
        Self {
            striping,
            schedule,
            growth,
            fitted,
            sampled,
            worked: Duration::ZERO,
            is_within_send,
            last_id: PRIMARY,
            next_dial,
            next_route_trial,
        }
    }

    /// Whether the last piece that it planned has left some of its send.
    pub(super) fn is_within_send(&self) -> bool {
        self.is_within_send
    }

    /// The length of a piece on `stream`, with `offered` bytes left to send, and where the next goes.
    pub(super) fn plan(
        &mut self,
        primary: &Stream,
        stream: StreamId,
        offered: usize,
    ) -> (usize, StreamId) {
        if self.striping.count == Some(1) {
            return (offered, PRIMARY);
        }
        let (now, extras) = (Instant::now(), self.striping.extras.clone());
        let mut outgoing = extras.outgoing.lock();
        self.fit_schedule(&mut outgoing);
        if self.sampled.is_none() {
            self.schedule.resume(|id| backlog(primary, &outgoing, id));
            self.sampled = Some(now);
        }
        // A send begins on the primary, whether or not that is the best stream for it.
        let first = if self.is_within_send { stream } else { self.schedule.choose(PRIMARY, 0) };
        let (len, next) = match self.schedule.piece_len(stream) {
            _ if first != stream => (0, first),
            len if len >= offered || self.schedule.len() == 1 => (offered, PRIMARY),
            len => (len, self.schedule.choose(stream, len)),
        };
        (self.is_within_send, outgoing.named) = (len < offered, [stream, next]);
        outgoing.streams.entry(stream).and_modify(|extra| extra.used = now);
        let routes = self.routes_to_dial(&outgoing, now);
        drop(outgoing);
        for route in routes {
            self.last_id += 1;
            (self.striping.dial)(self.last_id, route);
        }
        (len, next)
    }

    /// Streams beyond those that are wanted are left idle, and are closed in time.
    fn fit_schedule(&mut self, outgoing: &mut Outgoing) {
        let wanted = self.growth.wanted;
        if wanted > self.fitted {
            self.next_dial = None;
        }
        if std::mem::take(&mut outgoing.has_changed) || wanted != self.fitted {
            // Each route's first stream, then each one's second, and so on.
            let mut loads = self.loads([]);
            let mut places = Vec::from_iter(outgoing.streams.iter().map(|(&id, extra)| {
                loads[extra.route] += 1;
                (loads[extra.route], id)
            }));
            places.sort_unstable();
            self.schedule
                .set_extras(&Vec::from_iter(places.iter().take(wanted - 1).map(|it| it.1)));
            self.fitted = wanted;
        }
    }

    /// How many streams each route has, of the primary and extra ones by these `routes`.
    fn loads(&self, routes: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut loads = vec![0; self.striping.routes];
        routes.into_iter().chain([0]).for_each(|route| loads[route] += 1);
        loads
    }

    /// A route for each stream that is lacking, spread evenly, if it is time to ask.
    fn routes_to_dial(&mut self, outgoing: &Outgoing, now: Instant) -> Vec<usize> {
        if self.next_dial.is_some_and(|due| now < due) {
            return Vec::new();
        }
        self.next_dial = Some(now + DIAL_INTERVAL);
        let tries_all = self.next_route_trial.is_none_or(|due| due <= now);
        let mut loads = self.loads(outgoing.streams.values().map(|extra| extra.route));
        let mut lacking = self.growth.wanted - self.schedule.len();
        if tries_all {
            self.next_route_trial = Some(now + ROUTE_INTERVAL);
            let unused = loads.iter().take(self.growth.wanted).filter(|&&load| load == 0);
            lacking = lacking.max(unused.count());
        }
        let least_loaded = |_| {
            let usable = loads.iter_mut().zip(0..).filter(|(load, _)| tries_all || **load > 0);
            let (load, route) = usable.min()?;
            *load += 1;
            Some(route)
        };
        (0..lacking).filter_map(least_loaded).collect()
    }

    pub(super) fn note_written(&mut self, stream: StreamId, bytes: usize) {
        if self.sampled.is_some() {
            self.schedule.note_written(stream, bytes);
        }
    }

    /// Call it before each send and receive. While a large send is draining it samples the streams
    /// now and then, and returns the time, for [`Self::note_work`].
    #[inline]
    pub(super) fn observe(&mut self, primary: &Stream) -> Option<Instant> {
        let (sampled, now) = (self.sampled?, Instant::now());
        if now - sampled >= SAMPLE_INTERVAL {
            self.sample(primary, now - sampled);
        }
        self.sampled.map(|_| now)
    }

    pub(super) fn note_work(&mut self, began: Instant) {
        self.worked += began.elapsed();
    }

    fn sample(&mut self, primary: &Stream, elapsed: Duration) {
        let (outgoing, seconds) = (self.striping.extras.outgoing.lock(), elapsed.as_secs_f64());
        let drained = self.schedule.sample(|id| backlog(primary, &outgoing, id), seconds);
        self.sampled = self.sampled.filter(|_| drained.is_some()).map(|at| at + elapsed);
        let worked = std::mem::take(&mut self.worked).as_secs_f64();
        if let Some(bytes) = drained {
            self.growth.record(self.schedule.len(), Sample { bytes, seconds, worked });
        }
    }
}

/// A socket that has failed says so at the next write.
fn backlog(primary: &Stream, outgoing: &Outgoing, id: StreamId) -> usize {
    let extra = || outgoing.streams.get(&id).map(|extra| &extra.stream);
    let stream = if id == PRIMARY { Some(primary) } else { extra() };
    stream.and_then(|stream| stream.socket().unacknowledged().ok()).unwrap_or(0)
}
