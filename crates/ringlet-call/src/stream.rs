//! Moves a span to or from a byte stream, with no copy in between where it is contiguous.
#![allow(unsafe_code)]

use std::io::{self, Read, Write};

use crate::Span;

const BOUNCE: usize = 16 << 10;

impl Span<'_> {
    /// Offers the head of the span to `writer` once, and returns how much it took.
    pub fn write_to(&self, writer: &mut (impl Write + ?Sized)) -> io::Result<usize> {
        // SAFETY: the slice lives for one `write`, and writers are sockets and rings, which
        // hold no span.
        if let Some(bytes) = unsafe { self.as_slice() } {
            return writer.write(bytes);
        }
        let (head, mut bounce) = (self.window(0, BOUNCE), [0; BOUNCE]);
        head.read(&mut bounce[..head.len()]);
        writer.write(&bounce[..head.len()])
    }

    /// Fills the head of the span by one read of `reader`, and returns how much came.
    pub fn read_from(&self, reader: &mut (impl Read + ?Sized)) -> io::Result<usize> {
        // SAFETY: as in `write_to`.
        if let Some(bytes) = unsafe { self.as_mut_slice() } {
            return reader.read(bytes);
        }
        let mut bounce = [0; BOUNCE];
        let got = reader.read(&mut bounce[..self.len().min(BOUNCE)])?;
        self.window(0, got).write(&bounce[..got]);
        Ok(got)
    }
}
