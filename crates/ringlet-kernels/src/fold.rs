//! Cuts a reduction of S bytes from P sources into passes that a kernel can run.
//!
//! Steps: up to [`GROUP`] sources take one pass, with the accumulators in registers. More sources
//!   than that would overrun the prefetchers, so they go a tile at a time: one pass for each group,
//!   with the unrounded accumulators kept on the stack in between. The bytes after the last whole
//!   block go through the one-lane kernel if they are few, else through a zero-padded block.
//! Cost: each source is read once and the result is written once. Past one group, every further
//!   group also writes and reads the tile's accumulators, in the L1 cache.
//! Safe: only a tile's last pass writes the outputs, so they can be sources in any group. Every
//!   route does the same operations on an element in the same order, so all give the same bits.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

use crate::instruction_set::with_vector;
use crate::kernel::{Compiled, KernelSpec, MAX_BLOCK, Pass, select};
use crate::vector::Scalar;
use crate::{InstructionSet, Source};

/// The most sources that are read side by side.
const GROUP: usize = 8;
/// Bytes of accumulators in a tile.
const TILE: usize = 16 << 10;
/// Up to this many elements, one lane is faster than padding a block.
const FEW: usize = 8;

#[repr(align(64))]
struct Aligned<const N: usize>([u8; N]);

/// A reduction whose slices all have `len` bytes.
pub(crate) struct Passes<'a> {
    spec: &'a KernelSpec,
    sources: &'a [Source<'a>],
    /// One a source, or none.
    factors: &'a [f64],
    dst: *mut u8,
    /// May be null.
    copy: *mut u8,
    len: usize,
    outputs: PhantomData<&'a mut [u8]>,
}

impl<'a> Passes<'a> {
    #[inline]
    pub fn new(
        spec: &'a KernelSpec,
        dst: &'a mut [u8],
        copy: Option<&'a mut [u8]>,
        sources: &'a [Source<'a>],
        factors: &'a [f64],
    ) -> Self {
        let len = dst.len();
        assert!(!sources.is_empty(), "a reduction needs a source");
        let fits = |source: &Source| match source {
            Source::Bytes(bytes) => bytes.len() == len,
            Source::Destination => true,
            Source::Copy => copy.is_some(),
        };
        assert!(sources.iter().all(fits), "a source's length is not the destination's");
        let copy = copy.map_or(ptr::null_mut(), |copy| {
            assert!(copy.len() == len, "the copy's length is not the destination's");
            copy.as_mut_ptr()
        });
        Self { spec, sources, factors, dst: dst.as_mut_ptr(), copy, len, outputs: PhantomData }
    }

    #[inline]
    pub fn run(&self, instructions: InstructionSet) {
        let few = FEW * self.spec.dtype.size();
        let mut done = 0;
        if self.len > few {
            let kernel = with_vector!(instructions, V => select::<V>(self.spec));
            done = self.len & !(kernel.block - 1);
            // SAFETY: an `InstructionSet` shows that the CPU has it, and `done` is the end of the
            // last whole block.
            unsafe {
                if done > 0 {
                    self.blocks(kernel, 0..done);
                }
                if self.len - done > few {
                    return self.padded(kernel, done..self.len);
                }
            }
        }
        if done < self.len {
            // SAFETY: one lane runs on any CPU, and a kernel skips a block that is not whole.
            unsafe { self.blocks(select::<Scalar>(self.spec), done..self.len) };
        }
    }

    /// # Safety
    ///
    /// Here and below: the CPU can run `kernel`, and `bytes` lies within `len`.
    #[inline(always)]
    unsafe fn blocks(&self, kernel: Compiled, bytes: Range<usize>) {
        // SAFETY: the caller's promise. One group needs no room for accumulators.
        unsafe {
            if self.sources.len() <= GROUP {
                self.pass(kernel, 0, bytes, ptr::null_mut());
            } else {
                self.tiles(kernel, bytes);
            }
        }
    }

    // Kept apart so that small reductions do not pay for its large stack frame.
    #[inline(never)]
    unsafe fn tiles(&self, kernel: Compiled, bytes: Range<usize>) {
        let mut accumulators = MaybeUninit::<Aligned<TILE>>::uninit();
        let dtype = self.spec.dtype;
        let tile = TILE >> (dtype.accumulator().size().ilog2() - dtype.size().ilog2());
        let mut start = bytes.start;
        while start < bytes.end {
            let end = bytes.end.min(start + tile);
            for first in (0..self.sources.len()).step_by(GROUP) {
                // SAFETY: the tile's accumulators fit, and the first pass writes them all.
                unsafe { self.pass(kernel, first, start..end, accumulators.as_mut_ptr().cast()) };
            }
            start = end;
        }
    }

    /// Folds `bytes` of the group that starts at source `first`.
    #[inline(always)]
    unsafe fn pass(&self, kernel: Compiled, first: usize, bytes: Range<usize>, kept: *mut u8) {
        let mut pointers = [ptr::null(); GROUP];
        let group = self.group(first);
        for (i, pointer) in pointers.iter_mut().enumerate() {
            let Some(source) = group.get(i) else { break };
            *pointer = self.address(source).wrapping_add(bytes.start);
        }
        let pass = Pass {
            len: bytes.len(),
            dst: self.dst.wrapping_add(bytes.start),
            copy: if self.copy.is_null() { self.copy } else { self.copy.wrapping_add(bytes.start) },
            ..self.group_pass(first, &pointers[..group.len()], kept)
        };
        // SAFETY: every slice covers `bytes`, and the borrows in `new` keep the outputs apart from
        // each other and from the sources that are bytes.
        unsafe { (kernel.run)(&pass) };
    }

    /// Folds less than a block, by way of whole blocks on the stack.
    #[inline(never)]
    unsafe fn padded(&self, kernel: Compiled, bytes: Range<usize>) {
        let mut inputs = [const { MaybeUninit::<Aligned<MAX_BLOCK>>::uninit() }; GROUP];
        let mut accumulators = MaybeUninit::<Aligned<{ 4 * MAX_BLOCK }>>::uninit();
        let mut result = MaybeUninit::<Aligned<MAX_BLOCK>>::uninit();
        let result = result.as_mut_ptr().cast::<u8>();
        for first in (0..self.sources.len()).step_by(GROUP) {
            let mut pointers = [ptr::null(); GROUP];
            let group = self.group(first);
            for ((pointer, input), source) in pointers.iter_mut().zip(&mut inputs).zip(group) {
                let input = input.write(Aligned([0; MAX_BLOCK])).0.as_mut_ptr();
                // SAFETY: the source covers `bytes`, which is shorter than a block.
                unsafe { input.copy_from(self.address(source).add(bytes.start), bytes.len()) };
                *pointer = input.cast_const();
            }
            let pass =
                self.group_pass(first, &pointers[..group.len()], accumulators.as_mut_ptr().cast());
            // SAFETY: each buffer holds a block, and no accumulator is over 4 times its element.
            unsafe { (kernel.run)(&Pass { len: kernel.block, dst: result, ..pass }) };
        }
        for output in [self.dst, self.copy] {
            if !output.is_null() {
                // SAFETY: the last pass wrote `result`, and the output covers `bytes`.
                unsafe { output.add(bytes.start).copy_from(result, bytes.len()) };
            }
        }
    }

    /// A pass over a group, yet without bytes or outputs. Accumulators wait at `kept` in between.
    #[inline(always)]
    fn group_pass(&self, first: usize, sources: &'a [*const u8], kept: *mut u8) -> Pass<'a> {
        let none = ptr::null_mut();
        Pass {
            spec: self.spec,
            sources,
            factors: self.factors.get(first..).unwrap_or_default(),
            len: 0,
            resume: if first == 0 { none } else { kept },
            suspend: if first + sources.len() == self.sources.len() { none } else { kept },
            dst: none,
            copy: none,
        }
    }

    #[inline(always)]
    fn group(&self, first: usize) -> &[Source<'a>] {
        &self.sources[first..self.sources.len().min(first + GROUP)]
    }

    #[inline(always)]
    fn address(&self, source: &Source) -> *const u8 {
        match source {
            Source::Bytes(bytes) => bytes.as_ptr(),
            Source::Destination => self.dst,
            Source::Copy => self.copy,
        }
    }
}
