//! Access to host memory. This file makes every span, and so answers for these rules:
//!
//! - A span borrows the slice or the [`Call`] that holds its memory, and a [`SpanMut`] borrows it
//!   exclusively. No span is `Send` or `Sync`, so no other thread sees memory that can be written.
//! - Within the thread, spans may overlap in any way, as `&[Cell<u8>]` may. So a slice of one lives
//!   only while no other code runs, and two at once only after a check that they are apart.
//!
//! Strided memory is packed and unpacked a segment at a time and only when the call runs, since
//! an earlier call in the queue may still be writing it.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Deref;
use std::{ptr, slice};

use ringlet_kernels::Cache;
use smallvec::SmallVec;

use crate::pack::{Direction, pointer_to, transfer};
use crate::side::Side;
use crate::{Call, Device, Factor, Location};

/// A run of bytes in index order, whatever the strides. It may be read, and if `MUT` written.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span<'a, const MUT: bool = false>(Location<'a>, PhantomData<&'a [Cell<u8>]>);

/// A span that may be written.
pub type SpanMut<'a> = Span<'a, true>;

/// A span for each rank, or none where this rank has no such side.
pub type Spans<'a, const MUT: bool = false> = SmallVec<[Span<'a, MUT>; 8]>;

/// The bytes in all of `spans`.
pub fn total_len<const MUT: bool>(spans: &[Span<'_, MUT>]) -> usize {
    spans.iter().map(|span| span.len()).sum()
}

impl<'a, const MUT: bool> Deref for Span<'a, MUT> {
    type Target = Location<'a>;

    fn deref(&self) -> &Location<'a> {
        &self.0
    }
}

impl<'a> Span<'a> {
    /// A view of an engine's own memory.
    pub fn of(bytes: &'a [u8]) -> Self {
        Self(Location::flat(bytes.as_ptr().expose_provenance(), bytes.len()), PhantomData)
    }
}

impl<'a, const MUT: bool> Span<'a, MUT> {
    /// The same bytes, for reading.
    pub fn read_only(self) -> Span<'a> {
        Span(self.0, PhantomData)
    }

    /// At most `len` bytes from `offset` on: fewer, or none, where the span ends first.
    #[inline]
    pub fn window(&self, offset: usize, len: usize) -> Self {
        Self(self.0.window(offset, len), PhantomData)
    }

    /// Cuts off at most `len` bytes from the front, and returns them.
    #[inline]
    pub fn take(&mut self, len: usize) -> Self {
        let head = self.window(0, len);
        *self = self.window(len, usize::MAX);
        head
    }

    /// Successive parts of these lengths, or shorter where the span ends first.
    pub fn cut(mut self, lens: impl Iterator<Item = usize>) -> Spans<'a, MUT> {
        lens.map(|len| self.take(len)).collect()
    }

    fn pointer(&self) -> Option<*mut u8> {
        let address = self.address()?;
        Some(if self.is_empty() { ptr::dangling_mut() } else { pointer_to(address, 0) })
    }

    /// The memory itself, if it is plain and contiguous.
    ///
    /// # Safety
    /// No span may write these bytes while the slice is in use.
    pub unsafe fn as_slice(&self) -> Option<&'a [u8]> {
        // SAFETY: the bytes are borrowed for 'a, and the caller keeps this thread's writers away.
        self.pointer().map(|data| unsafe { slice::from_raw_parts(data, self.len()) })
    }

    /// A packed copy.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut packed = vec![0; self.len()];
        self.read(&mut packed);
        packed
    }

    /// Copies the span into `packed`, which has its length.
    #[inline]
    pub fn read(&self, packed: &mut [u8]) {
        self.read_through(Cache::Keep, packed);
    }

    /// Like [`Span::read`], with a say in whether `packed` stays in the cache.
    #[inline]
    pub fn read_through(&self, cache: Cache, packed: &mut [u8]) {
        assert_eq!(packed.len(), self.len());
        // SAFETY: `packed` is exclusive, so it is not part of the span, and the slice ends here.
        unsafe {
            match self.as_slice() {
                Some(memory) => cache.copy(packed, memory),
                None => transfer(self.0, packed.as_mut_ptr(), Direction::Pack),
            }
        }
    }
}

impl<'a> SpanMut<'a> {
    /// A view of an engine's own memory.
    pub fn of_mut(bytes: &'a mut [u8]) -> Self {
        Self(Location::flat(bytes.as_mut_ptr().expose_provenance(), bytes.len()), PhantomData)
    }

    /// The memory itself, if it is plain and contiguous.
    ///
    /// # Safety
    /// No span may read or write these bytes while the slice is in use.
    pub unsafe fn as_mut_slice(&self) -> Option<&'a mut [u8]> {
        // SAFETY: the bytes are borrowed exclusively for 'a, and the caller keeps other spans away.
        self.pointer().map(|data| unsafe { slice::from_raw_parts_mut(data, self.len()) })
    }

    /// Fills the span from `packed`, which has its length.
    #[inline]
    pub fn write(&self, packed: &[u8]) {
        self.write_through(Cache::Keep, packed);
    }

    /// Like [`Span::write`], for a piece of an output that may be too large to stay in `cache`.
    #[inline]
    pub fn write_through(&self, cache: Cache, packed: &[u8]) {
        assert_eq!(packed.len(), self.len());
        // SAFETY: `packed` is borrowed, so it is not part of memory that this span has borrowed
        // exclusively. Unpacking only reads it, and the slice ends here.
        unsafe {
            match self.as_mut_slice() {
                Some(memory) => cache.copy(memory, packed),
                None => transfer(self.0, packed.as_ptr().cast_mut(), Direction::Unpack),
            }
        }
    }

    /// Fills the span from `source`, which has its length.
    #[inline]
    pub fn copy_from(&self, cache: Cache, source: Span<'_>) {
        assert_eq!(source.len(), self.len());
        match (self.pointer(), source.pointer()) {
            _ if self.is_same(&source) => {}
            // SAFETY: the spans are apart, so writing this one leaves the slice alone.
            (_, Some(from)) if !self.may_meet(&source) => unsafe {
                self.write_through(cache, slice::from_raw_parts(from, self.len()));
            },
            // SAFETY: both are valid for their length, and `ptr::copy` allows any overlap.
            (Some(to), Some(from)) => unsafe { ptr::copy(from, to, self.len()) },
            _ => self.copy_in_steps(source),
        }
    }

    // Kept apart so that other copies do not pay for its large stack frame.
    #[inline(never)]
    fn copy_in_steps(mut self, mut source: Span<'_>) {
        let mut packed = [0; 16 << 10];
        while !source.is_empty() {
            let step = source.take(packed.len());
            step.read(&mut packed[..step.len()]);
            self.take(step.len()).write(&packed[..step.len()]);
        }
    }
}

/// Spans laid end to end, without copying their bytes.
pub struct Concat<'a, const MUT: bool = false>(Side, PhantomData<Span<'a, MUT>>);

impl<'a, const MUT: bool> Concat<'a, MUT> {
    /// Joins `spans`, in order.
    pub fn new(spans: impl IntoIterator<Item = Span<'a, MUT>>) -> Self {
        let mut side = Side::default();
        spans.into_iter().flat_map(|span| span.to_pieces()).for_each(|piece| side.push(piece));
        Self(side, PhantomData)
    }

    /// The whole sequence.
    pub fn span(&self) -> Span<'_, MUT> {
        Span(self.0.whole(), PhantomData)
    }
}

/// These panic if the call's memory is a GPU's.
impl Call {
    /// All that the call reads: empty if nothing.
    pub fn input(&self) -> Span<'_> {
        self.span(self.input.whole())
    }

    /// All that the call writes: empty if nothing.
    pub fn output(&mut self) -> SpanMut<'_> {
        self.span(self.output.whole())
    }

    /// Adds a span for each part of a side, or one for all of it, and returns the factor as it is now.
    #[inline]
    pub(crate) fn lend<'a>(
        &'a mut self,
        inputs: &mut Spans<'a>,
        outputs: &mut Spans<'a, true>,
    ) -> f64 {
        self.input.parts().for_each(|part| inputs.push(self.span(part)));
        self.output.parts().for_each(|part| outputs.push(self.span(part)));
        match &self.factor {
            Factor::Scalar(value) => *value,
            Factor::Tensor(buffer) => {
                let element = Location::over(slice::from_ref(&buffer.piece), 0..buffer.piece.len);
                let element = self.span::<false>(element).to_vec();
                ringlet_kernels::to_f64(buffer.dtype, &element).unwrap_or(f64::NAN)
            }
        }
    }

    #[inline]
    fn span<'a, const MUT: bool>(&self, location: Location<'a>) -> Span<'a, MUT> {
        assert!(self.device == Device::Cpu, "the host cannot reach a GPU's memory");
        Span(location, PhantomData)
    }
}
