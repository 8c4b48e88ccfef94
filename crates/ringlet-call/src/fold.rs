//! One reduction step over spans: this rank's elements and its peers' bytes, into an output.
#![allow(unsafe_code)]

use ringlet_kernels::{Reducer, Source};
use smallvec::SmallVec;

use crate::{Span, SpanMut};

/// What a step reduces: `others` in order, with `own` inserted at `own_position`.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    /// This rank's elements, which may be the output itself.
    pub own: Span<'a>,
    /// How many of `others` come before `own`.
    pub own_position: usize,
    /// The peers' elements, packed.
    pub others: &'a [&'a [u8]],
    /// For PREMUL_SUM, a factor for each term, `own` included.
    pub factors: &'a [f64],
}

/// Reduces spans of any layout. Contiguous ones are used where they lie; the rest pass through
/// memory kept here, which grows to the longest step and no further.
#[derive(Default)]
pub struct Fold {
    own: Vec<u8>,
    result: Vec<u8>,
}

impl Fold {
    /// Stores the reduction of `terms` in `output`, in `copy`, or in both.
    pub fn run(
        &mut self,
        reducer: &Reducer,
        terms: Terms<'_>,
        output: Option<SpanMut<'_>>,
        copy: Option<&mut [u8]>,
    ) {
        self.fold(reducer, terms, output, copy, None);
    }

    /// Like [`Fold::run`], where `copy` holds one more term, which comes at `position` among all.
    pub fn run_over(
        &mut self,
        reducer: &Reducer,
        terms: Terms<'_>,
        output: Option<SpanMut<'_>>,
        (position, copy): (usize, &mut [u8]),
    ) {
        self.fold(reducer, terms, output, Some(copy), Some(position));
    }

    #[inline(always)]
    fn fold(
        &mut self,
        reducer: &Reducer,
        terms: Terms<'_>,
        output: Option<SpanMut<'_>>,
        copy: Option<&mut [u8]>,
        copy_position: Option<usize>,
    ) {
        let len = terms.own.len();
        let in_place = output.is_some_and(|out| out.address().is_some() && out.is_same(&terms.own));
        let is_apart = !in_place && output.is_none_or(|out| !out.may_meet(&terms.own));
        // SAFETY: only the output is written while this slice lives, and they are apart.
        let own = match if is_apart { unsafe { terms.own.as_slice() } } else { None } {
            _ if in_place => Source::Destination,
            Some(bytes) => Source::Bytes(bytes),
            None => {
                self.own.resize(len, 0);
                terms.own.read(&mut self.own);
                Source::Bytes(&self.own)
            }
        };
        let mut sources: SmallVec<[Source<'_>; 16]> =
            terms.others.iter().map(|bytes| Source::Bytes(bytes)).collect();
        sources.insert(terms.own_position, own);

        // SAFETY: no source is a slice of the output, and no span is used while this one lives.
        let flat_output = output.and_then(|out| unsafe { out.as_mut_slice() });
        if let Some(position) = copy_position {
            sources.insert(
                position,
                if flat_output.is_some() { Source::Copy } else { Source::Destination },
            );
        }
        match (flat_output, copy) {
            (Some(out), copy) => reducer.reduce_and_copy(out, copy, &sources, terms.factors),
            (None, copy) => {
                let result = copy.unwrap_or_else(|| {
                    self.result.resize(len, 0);
                    &mut self.result
                });
                reducer.reduce(result, &sources, terms.factors);
                output.inspect(|out| out.write(result));
            }
        }
    }
}
