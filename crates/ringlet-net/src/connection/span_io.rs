//! Moves spans to and from a stream. Contiguous memory is not copied.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, Read, Write};

use ringlet_call::{Span, SpanMut};
use smallvec::SmallVec;

use crate::Stream;

/// Strided memory is packed this much at a time.
const PACKED: usize = 64 << 10;
/// So little is cheaper to copy together than to hand over, or to encrypt, in parts.
const GATHERED: usize = 512;

/// Writes some of `heads` followed by `body`.
pub(super) fn write(stream: &mut Stream, heads: [&[u8]; 2], body: Span<'_>) -> io::Result<usize> {
    let (head_len, mut gathered) = (heads[0].len() + heads[1].len(), [0; GATHERED]);
    if let Some(all) = gathered.get_mut(..head_len + body.len()) {
        all[..heads[0].len()].copy_from_slice(heads[0]);
        all[heads[0].len()..head_len].copy_from_slice(heads[1]);
        body.read(&mut all[head_len..]);
        return stream.write(all);
    }
    let mut write = |body: &[u8]| {
        let parts = heads.into_iter().chain([body]).filter(|part| !part.is_empty());
        stream.write_vectored(&parts.map(IoSlice::new).collect::<SmallVec<[_; 3]>>())
    };
    // SAFETY: the slice lives for one write, during which this thread runs nothing else.
    match unsafe { body.as_slice() } {
        Some(memory) => write(memory),
        None => write(&body.window(0, PACKED).to_vec()),
    }
}

pub(super) fn read(stream: &mut Stream, into: SpanMut<'_>) -> io::Result<usize> {
    // SAFETY: the slice lives for one read, during which this thread runs nothing else.
    match unsafe { into.as_mut_slice() } {
        Some(memory) => stream.read(memory),
        None => {
            let mut packed = vec![0; into.len().min(PACKED)];
            stream.read(&mut packed).inspect(|&len| into.window(0, len).write(&packed[..len]))
        }
    }
}
