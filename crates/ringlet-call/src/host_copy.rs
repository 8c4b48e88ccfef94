//! A call on a GPU's memory, as the same call on contiguous copies on the host.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::{Buffer, Call, Device, Factor, Geometry, Lazy, Location, Overlap, Owner};

/// Where the copies of a call's input, output and tensor factor begin.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the type's says it")]
pub struct HostPlaces {
    pub input: usize,
    pub output: usize,
    pub factor: usize,
}

impl HostPlaces {
    /// Each moved by `base`.
    #[must_use]
    pub fn offset(self, base: usize) -> Self {
        Self { input: base + self.input, output: base + self.output, factor: base + self.factor }
    }
}

impl Call {
    /// Whether it reads and writes the same elements, and has no part for each rank.
    pub fn is_in_place(&self) -> bool {
        let (input, output) = self.locations();
        input.is_same(&output) && self.input.part_count() + self.output.part_count() == 0
    }

    /// Whether it may read or write memory that `earlier` writes.
    pub fn may_use_output_of(&self, earlier: &Self) -> bool {
        let factor = match &self.factor {
            Factor::Tensor(factor) => Location::flat(factor.address(), factor.dtype.size()),
            Factor::Scalar(_) => Location::default(),
        };
        let written = earlier.output.whole();
        [self.input.whole(), self.output.whole(), factor].iter().any(|used| used.may_meet(&written))
    }

    /// The same call on the memory at `places`. Ranks take it for a call on the CPU.
    ///
    /// # Safety
    /// As for [`Buffer::new`], of each place and each `owner`. The places are aligned and do not
    /// overlap, but for an input and an output that are one if the call [`is_in_place`].
    ///
    /// [`is_in_place`]: Self::is_in_place
    pub unsafe fn on_host(&self, places: HostPlaces, owner: impl Fn() -> Owner) -> Self {
        let factor = match &self.factor {
            Factor::Tensor(factor) => {
                let (address, lazy) = (places.factor, Lazy::default());
                let geometry = Geometry { address, shape: &[], strides: &[], unit: 1, lazy };
                // SAFETY: the caller's promise.
                let copy =
                    unsafe { Buffer::new(geometry, factor.dtype, Device::Cpu, false, owner()) };
                Factor::Tensor(Arc::new(copy))
            }
            scalar => scalar.clone(),
        };
        Self {
            device: Device::Cpu,
            factor,
            input: self.input.packed_at(places.input),
            output: self.output.packed_at(places.output),
            overlap: Overlap::None,
            owners: [owner()].into_iter().collect(),
            allocated: Vec::new(),
            ..*self
        }
    }
}
