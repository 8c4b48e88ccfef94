//! Several spans as one.

use std::marker::PhantomData;

use crate::Span;
use crate::side::Side;

/// Spans laid end to end, without copying their bytes.
pub struct Concat<'a> {
    side: Side,
    memory: PhantomData<Span<'a>>,
}

impl<'a> Concat<'a> {
    /// Joins `spans`, in order.
    pub fn new(spans: impl IntoIterator<Item = Span<'a>>) -> Self {
        let mut side = Side::default();
        spans.into_iter().flat_map(Span::to_pieces).for_each(|piece| side.push(piece));
        Self { side, memory: PhantomData }
    }

    /// The whole sequence.
    pub fn span(&self) -> Span<'_> {
        self.side.whole()
    }
}
