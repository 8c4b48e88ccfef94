//! The safe face of the reductions.

use crate::float_mode::DefaultFloatMode;
use crate::fold::Passes;
use crate::kernel::KernelSpec;
use crate::{DType, InstructionSet, ReduceOp};

/// An op that makes no sense for a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{op} is not defined for {dtype}, which {}", alternatives(*dtype))]
pub struct Unsupported {
    /// The op that was asked for.
    pub op: ReduceOp,
    /// The type that does not take it.
    pub dtype: DType,
}

fn alternatives(dtype: DType) -> String {
    let names: Vec<_> =
        ReduceOp::ALL.into_iter().filter(|op| op.accepts(dtype)).map(ReduceOp::name).collect();
    match names.split_last() {
        Some((last, rest)) => format!("takes {} and {last}", rest.join(", ")),
        None => "can be moved but not reduced".to_owned(),
    }
}

/// One operand of a reduction.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// As many bytes as the destination has.
    Bytes(&'a [u8]),
    /// What the destination holds before the reduction.
    Destination,
    /// What the copy holds before the reduction.
    Copy,
}

/// An op on a type that takes it.
///
/// ```
/// use ringlet_kernels::{DType, ReduceOp, Reducer, Source};
///
/// let mut mine = [1, 200];
/// let sources = [Source::Bytes(&[2, 100]), Source::Destination];
/// Reducer::new(DType::U8, ReduceOp::Sum)?.reduce(&mut mine, &sources, &[]);
/// assert_eq!(mine, [3, 44]);
/// # Ok::<(), ringlet_kernels::Unsupported>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Reducer {
    dtype: DType,
    op: ReduceOp,
    divisor: Option<f64>,
    instructions: InstructionSet,
}

impl Reducer {
    /// Fails unless [`ReduceOp::accepts`] the type.
    #[inline]
    pub fn new(dtype: DType, op: ReduceOp) -> Result<Self, Unsupported> {
        if !op.accepts(dtype) {
            return Err(Unsupported { op, dtype });
        }
        Ok(Self { dtype, op, divisor: None, instructions: InstructionSet::best() })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The op.
    pub fn op(&self) -> ReduceOp {
        self.op
    }

    /// Sets what [`ReduceOp::Avg`] divides the sum by, in place of the number of sources.
    ///
    /// Floats cast it to their accumulator. Integers take its whole part, and at least 1.
    #[must_use]
    pub fn with_divisor(self, divisor: f64) -> Self {
        Self { divisor: Some(divisor), ..self }
    }

    /// What [`Self::with_divisor`] set.
    pub fn divisor(&self) -> Option<f64> {
        self.divisor
    }

    /// The same op on [`DType::accumulator`].
    #[must_use]
    pub fn widened(self) -> Self {
        Self { dtype: self.dtype.accumulator(), ..self }
    }

    /// Combines partial results of this op: for AVG and PREMUL_SUM that is a plain sum.
    #[must_use]
    pub fn partial(self) -> Self {
        let op = if matches!(self.op, ReduceOp::Avg | ReduceOp::PremulSum) {
            ReduceOp::Sum
        } else {
            self.op
        };
        Self { op, ..self }
    }

    /// Runs on `instructions` in place of the best that the CPU has. The results are the same.
    #[must_use]
    pub fn with_instruction_set(self, instructions: InstructionSet) -> Self {
        Self { instructions, ..self }
    }

    /// Sets each element of `dst` to the fold of the sources' elements, in list order.
    ///
    /// [`ReduceOp::PremulSum`] multiplies each source by its entry in `factors`, cast to the accumulator.
    /// Other ops ignore `factors`. On bool, any byte but 0 is true, and the result is 0 or 1.
    ///
    /// # Panics
    ///
    /// If there is no source, the slices differ in length or end within an element, or
    /// [`ReduceOp::PremulSum`] has not one factor a source.
    #[inline]
    pub fn reduce(&self, dst: &mut [u8], sources: &[Source<'_>], factors: &[f64]) {
        self.reduce_and_copy(dst, None, sources, factors);
    }

    /// Like [`Self::reduce`], and stores the result in any `copy` too, in the same pass.
    pub fn reduce_and_copy(
        &self,
        dst: &mut [u8],
        copy: Option<&mut [u8]>,
        sources: &[Source<'_>],
        factors: &[f64],
    ) {
        let Self { dtype, op, instructions, .. } = *self;
        // The size of every type that can be reduced is a power of two.
        assert!(dst.len() & (dtype.size() - 1) == 0, "the destination ends within an element");
        let factors = if op == ReduceOp::PremulSum {
            assert_eq!(factors.len(), sources.len(), "PREMUL_SUM needs one factor a source");
            factors
        } else {
            &[]
        };
        let divisor = self.divisor.unwrap_or(sources.len() as f64);
        let spec = KernelSpec { dtype, op, divisor };
        let _mode = DefaultFloatMode::enter();
        Passes::new(&spec, dst, copy, sources, factors).run(instructions);
    }
}
