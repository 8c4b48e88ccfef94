//! The inner loop of every reduction, and the table that picks one for a type and an op.
#![allow(unsafe_code)]

/// `array::map` takes a closure, which would not be compiled for the kernel's instruction set.
macro_rules! map {
    ($block:expr, |$item:ident| $body:expr) => {{
        let mut block = $block;
        for slot in &mut block {
            let $item = *slot;
            *slot = $body;
        }
        block
    }};
}

mod complex;
mod float;
mod plain;
mod table;

use std::marker::PhantomData;

pub(crate) use table::select;

use crate::vector::{Routine, Vector};
use crate::{DType, ReduceOp};

/// The most bytes of a source that any kernel takes at a time.
pub(crate) const MAX_BLOCK: usize = 256;

/// What to compute. `op` accepts `dtype`.
pub(crate) struct KernelSpec {
    pub dtype: DType,
    pub op: ReduceOp,
    /// For [`ReduceOp::Avg`].
    pub divisor: f64,
}

/// One walk along a few sources, side by side.
///
/// `len` is a whole number of the kernel's blocks. Each source, `dst` and `copy` is valid for `len`
/// bytes, and a source is either one of those two itself or apart from both.
pub(crate) struct Pass<'a> {
    pub spec: &'a KernelSpec,
    /// At least one.
    pub sources: &'a [*const u8],
    /// One a source for [`ReduceOp::PremulSum`].
    pub factors: &'a [f64],
    pub len: usize,
    /// The accumulators that a pass over earlier sources left, or null.
    pub resume: *const u8,
    /// Where to leave the accumulators in place of a result, or null.
    pub suspend: *mut u8,
    pub dst: *mut u8,
    /// May be null.
    pub copy: *mut u8,
}

/// A kernel, compiled for an instruction set.
#[derive(Clone, Copy)]
pub(crate) struct Compiled {
    /// Needs a CPU with that instruction set, and a pass that keeps [`Pass`]'s promises.
    pub run: unsafe fn(&Pass<'_>),
    /// Bytes of a source in a block: a power of two, up to [`MAX_BLOCK`].
    pub block: usize,
}

/// An op on a type, over as many elements as fit in a few registers.
trait Kernel: Copy {
    /// Accumulators. They are no larger than the same elements as [`DType::accumulator`].
    type Block: Copy;
    /// Bytes of a source in a block.
    const BYTES: usize;
    /// Whether the kernel is worth a second loop, for the fewest sources: there overhead counts most.
    const HOT: bool = false;

    fn new(spec: &KernelSpec) -> Self;

    /// # Safety
    ///
    /// `src` is valid for [`Self::BYTES`], and the CPU has the kernel's instructions.
    unsafe fn load(self, src: *const u8) -> Self::Block;

    /// Applies the factor of the source with this index, if the op has factors.
    #[inline(always)]
    fn premultiply(self, block: Self::Block, _factors: &[f64], _source: usize) -> Self::Block {
        block
    }

    fn combine(self, earlier: Self::Block, later: Self::Block) -> Self::Block;

    /// Whatever follows the last source.
    fn finish(self, block: Self::Block) -> Self::Block;

    /// # Safety
    ///
    /// `dst` is valid for [`Self::BYTES`].
    unsafe fn store(self, block: Self::Block, dst: *mut u8);
}

fn compile<V: Vector, K: Kernel>() -> Compiled {
    const { assert!(K::BYTES.is_power_of_two() && K::BYTES <= MAX_BLOCK) };
    Compiled { run: V::run::<Walk<K>>, block: K::BYTES }
}

struct Walk<K>(PhantomData<K>);

impl<K: Kernel> Routine for Walk<K> {
    type Args<'a> = Pass<'a>;

    #[inline(always)]
    unsafe fn run(pass: &Pass<'_>) {
        // SAFETY: the caller's promise.
        unsafe {
            match *pass.sources {
                // With the count and the nulls known to the compiler, the loop has next to no overhead.
                [a, b] if K::HOT && pass.resume.is_null() && pass.suspend.is_null() => {
                    let none = std::ptr::null_mut();
                    Self::walk(&Pass { sources: &[a, b], resume: none, suspend: none, ..*pass });
                }
                _ => Self::walk(pass),
            }
        }
    }
}

impl<K: Kernel> Walk<K> {
    #[inline(always)]
    unsafe fn walk(pass: &Pass<'_>) {
        let Pass { spec, sources, factors, len, resume, suspend, dst, copy } = *pass;
        let kernel = K::new(spec);
        let (resume, suspend) = (resume.cast::<K::Block>(), suspend.cast::<K::Block>());
        let first = sources[0];
        for index in 0..len / K::BYTES {
            let at = index * K::BYTES;
            // SAFETY: the block at `at` lies within `len`, for which `Pass` makes every pointer
            // valid. It is read from every source before it is written, so `dst` may be a source.
            unsafe {
                let mut block = kernel.premultiply(kernel.load(first.add(at)), factors, 0);
                if !resume.is_null() {
                    block = kernel.combine(resume.add(index).read_unaligned(), block);
                }
                let mut source = 1;
                while source < sources.len() {
                    let next = kernel.load(sources[source].add(at));
                    block = kernel.combine(block, kernel.premultiply(next, factors, source));
                    source += 1;
                }
                if !suspend.is_null() {
                    suspend.add(index).write_unaligned(block);
                    continue;
                }
                let block = kernel.finish(block);
                kernel.store(block, dst.add(at));
                if !copy.is_null() {
                    kernel.store(block, copy.add(at));
                }
            }
        }
    }
}
