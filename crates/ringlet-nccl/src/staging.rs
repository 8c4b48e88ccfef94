//! Calls on CUDA memory that the CPU engine runs, on copies in pinned memory.
//!
//! Steps: copy the input to the host, behind the caller's stream; run the call there, in its turn;
//!   copy the output back. The host waits for the second step, and a stream only for the third.
//! Cost: two copies, and pinned memory for both sides unless the call is in place. Each direction
//!   has a stream, so while one call runs the next one's input and the last one's output are copied.
//! Safe: no stream ever waits for a peer, so a fault leaves the GPU free and the output as it was.
//!   A collective that uses what an earlier one writes is copied only when its turn has come.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use ringlet_call::{Call, Direction, Factor, HostPlaces, Owner};
use ringlet_work::{Error, Result};

use crate::ffi::{Event, Gpu, Memcpy, OwnedStream, Pinned, Stream};
use crate::plan::add_copies;
use crate::watchdog::BUSY_TICK;

const ALIGNMENT: usize = 128;
/// The sweeps that find nothing before their thread ends.
const IDLE_SWEEPS: usize = 250;

/// Stages one group's calls on one GPU.
pub struct Stager {
    gpu: &'static Gpu,
    to_host: OwnedStream,
    to_gpu: OwnedStream,
    /// The calls that hold memory. Absent while no thread sweeps them.
    unfinished: Mutex<Option<Vec<Arc<Staged>>>>,
}

/// The copies of calls that end together.
pub struct Staged {
    stager: Arc<Stager>,
    /// The caller's stream, if the calls' memory, once freed, is reused only by later work on it.
    allocated_on: Option<Stream>,
    state: Mutex<State>,
}

struct State {
    /// Those that are not enqueued yet.
    downloads: Vec<Memcpy>,
    uploads: Vec<Memcpy>,
    /// After the last copy that is enqueued, and the caller's stream as it was at the call.
    last: Event,
    /// Set when nothing more will be enqueued.
    outcome: Option<Result<()>>,
    /// The memory of both sides.
    calls: Vec<Call>,
    pinned: Option<Arc<Pinned>>,
}

impl Stager {
    /// It does not wait for anything.
    pub fn new(gpu: &'static Gpu) -> Result<Arc<Self>> {
        let _context = gpu.enter()?;
        // The kernel for strided arrays is not to wait behind long ones.
        let (to_host, to_gpu) = (gpu.new_stream(true)?, gpu.new_stream(true)?);
        Ok(Arc::new(Self { gpu, to_host, to_gpu, unfinished: Mutex::default() }))
    }

    /// The ordinal of its GPU.
    pub fn device(&self) -> i32 {
        self.gpu.ordinal
    }

    /// Starts to copy the inputs of `calls`, after all that is on `stream` now.
    ///
    /// # Safety
    /// The calls that it returns, which are on the host, must not run before
    /// [`Staged::is_on_host`], and must have ended before [`Staged::finish`].
    pub unsafe fn stage(
        self: &Arc<Self>,
        calls: Vec<Call>,
        stream: Stream,
        stream_ordered_memory: bool,
    ) -> Result<(Vec<Call>, Arc<Staged>)> {
        let _context = self.gpu.enter()?;
        if self.gpu.is_capturing(stream)? {
            let message = "a CUDA graph cannot hold a call that goes through the host, as in a \
                           Gloo group or among ranks that share a GPU; make it outside the capture";
            return Err(Error::Value(message.to_owned()));
        }
        let mut len = 0;
        let places: Vec<_> = calls.iter().map(|call| lay_out(call, &mut len)).collect();
        let pinned = Arc::new(Pinned::new(self.gpu, len)?);
        let (mut on_host, mut downloads, mut uploads) = (Vec::new(), Vec::new(), Vec::new());
        for (call, places) in calls.iter().zip(places) {
            let (at, (input, output)) = (places.offset(pinned.block.on_gpu), call.locations());
            add_copies(&mut downloads, input, call.dtype(), at.input, Direction::Pack)?;
            add_copies(&mut uploads, output, call.dtype(), at.output, Direction::Unpack)?;
            if let Factor::Tensor(factor) = call.factor() {
                let (from, len) = (factor.address(), factor.dtype().size());
                downloads.push(Memcpy::Flat { to: at.factor, from, len });
            }
            let owner = || Owner::new(pinned.clone());
            // SAFETY: the block has room for all places, and the caller keeps the call from running
            // while the GPU copies.
            on_host.push(unsafe { call.on_host(places.offset(pinned.block.on_host), owner) });
        }

        let (mut unfinished, last) = (self.unfinished.lock(), self.gpu.record(stream)?);
        if unfinished.is_none() {
            let (stager, thread) =
                (self.clone(), thread::Builder::new().name("ringlet-staging".into()));
            thread
                .spawn(move || stager.sweep())
                .map_err(|why| Error::system("start a thread", why))?;
        }
        let unfinished = unfinished.get_or_insert_default();
        let must_wait = unfinished.iter().any(|earlier| earlier.writes_for(&calls));
        let state = State { downloads, uploads, last, outcome: None, calls, pinned: Some(pinned) };
        let allocated_on = stream_ordered_memory.then_some(stream);
        let staged =
            Arc::new(Staged { stager: self.clone(), allocated_on, state: Mutex::new(state) });
        unfinished.push(staged.clone());
        if !must_wait {
            let begun = self.download(&mut staged.state.lock(), self.to_host.get());
            begun.or_else(|error| staged.finish(Err(error)))?;
        }
        Ok((on_host, staged))
    }

    fn download(&self, state: &mut State, on: Stream) -> Result<()> {
        let copies = std::mem::take(&mut state.downloads);
        self.enqueue(state, &copies, on)
    }

    fn enqueue(&self, state: &mut State, copies: &[Memcpy], on: Stream) -> Result<()> {
        if copies.is_empty() {
            return Ok(());
        }
        state.last.block(on)?;
        // SAFETY: `state` holds the memory of both sides until `last` has happened, or until all
        // that could reuse it waits for that.
        let enqueued = copies.iter().try_for_each(|copy| unsafe { copy.enqueue(self.gpu, on) });
        state.last = self.gpu.record(on)?;
        enqueued
    }

    /// Lets go of each call's memory when it has ended and the GPU is done with it.
    fn sweep(&self) {
        let mut idle = 0;
        loop {
            thread::sleep(BUSY_TICK);
            let mut unfinished = self.unfinished.lock();
            let list = unfinished.get_or_insert_default();
            idle = if list.is_empty() { idle + 1 } else { 0 };
            let done: Vec<_> = list.extract_if(.., |staged| staged.is_done()).collect();
            unfinished.take_if(|_| idle == IDLE_SWEEPS);
            // An owner may run any code.
            drop(unfinished);
            done.iter().for_each(|staged| staged.release());
            if idle == IDLE_SWEEPS {
                return;
            }
        }
    }
}

/// Where a call's parts go in a block, after the `len` bytes that are taken.
fn lay_out(call: &Call, len: &mut usize) -> HostPlaces {
    let mut take = |bytes: usize| std::mem::replace(len, *len + bytes.next_multiple_of(ALIGNMENT));
    let (read, written) = call.locations();
    let input = take(read.len());
    let output = if call.is_in_place() { input } else { take(written.len()) };
    let factor = take(if matches!(call.factor(), Factor::Tensor(_)) { ALIGNMENT } else { 0 });
    HostPlaces { input, output, factor }
}

impl Staged {
    /// The ordinal of its GPU.
    pub fn device(&self) -> i32 {
        self.stager.device()
    }

    /// Messages are outside the order of collectives, and of each other.
    fn writes_for(&self, later: &[Call]) -> bool {
        let (state, is_ordered) = (self.state.lock(), |call: &&Call| !call.op_type().is_message());
        let mut own = state.calls.iter().filter(is_ordered);
        own.any(|call| later.iter().filter(is_ordered).any(|it| it.may_use_output_of(call)))
    }

    /// Whether the calls can run. Ask it only once the collectives before them have finished.
    pub fn is_on_host(&self) -> Result<bool> {
        let _context = self.stager.gpu.enter()?.relax_capture_mode()?;
        let mut state = self.state.lock();
        if !state.downloads.is_empty() {
            if !state.last.has_happened()? {
                return Ok(false);
            }
            // Behind the earlier calls' outputs. Nothing on that stream waits for the caller's.
            self.stager.download(&mut state, self.stager.to_gpu.get())?;
        }
        state.last.has_happened()
    }

    /// Takes the outcome on the host, and if it is good starts to copy the outputs back. Only the
    /// first call counts, and all return what that one did.
    pub fn finish(&self, outcome: Result<()>) -> Result<()> {
        let Stager { gpu, to_gpu, .. } = &*self.stager;
        gpu.libraries.check_process()?;
        let mut state = self.state.lock();
        if let Some(earlier) = &state.outcome {
            return earlier.clone();
        }
        let copies = std::mem::take(&mut state.uploads);
        let outcome = outcome.and_then(|()| {
            let _context = gpu.enter()?.relax_capture_mode()?;
            self.stager.enqueue(&mut state, &copies, to_gpu.get())
        });
        state.outcome.insert(outcome).clone()
    }

    /// Makes later work on `stream` wait for the outputs, after a good [`Staged::finish`].
    pub fn order_before(&self, stream: Stream) -> Result<()> {
        let _context = self.stager.gpu.enter()?;
        self.state.lock().last.block(stream)?;
        if self.allocated_on == Some(stream) {
            let _calls = std::mem::take(&mut self.state.lock().calls);
        }
        Ok(())
    }

    fn release(&self) {
        let _calls = std::mem::take(&mut self.state.lock().calls);
        self.state.lock().pinned = None;
    }

    /// Whether it has finished, and the GPU has nothing left to do for it.
    pub fn is_done(&self) -> bool {
        let ask = || {
            self.stager.gpu.libraries.check_process()?;
            let _context = self.stager.gpu.enter()?.relax_capture_mode()?;
            let state = self.state.lock();
            Ok::<_, Error>(state.outcome.is_some() && state.last.has_happened()?)
        };
        // A GPU that cannot be asked runs nothing more.
        ask() != Ok(false)
    }
}
