//! The scratch memory of one launch.

use ringlet_work::{Error, Result};

use crate::ffi::{Gpu, Scratch, Stream};

/// If it is dropped without [`ScratchList::free`], the memory is never freed.
pub(crate) struct ScratchList {
    pub(crate) gpu: &'static Gpu,
    /// The only stream that may use the memory.
    pub(crate) stream: Stream,
    scratch: Vec<Scratch>,
}

impl ScratchList {
    pub(crate) fn new(gpu: &'static Gpu, stream: Stream) -> Self {
        Self { gpu, stream, scratch: Vec::new() }
    }

    /// The address of `len` more bytes.
    pub(crate) fn take(&mut self, len: usize) -> Result<usize> {
        let scratch = self.gpu.scratch(len, self.stream).map_err(|why| {
            Error::System(format!(
                "could not get {len} bytes of GPU memory to lay an array out for NCCL: {why}\n\
                 Pass one contiguous array in place of a list or a strided view, or free some."
            ))
        })?;
        let address = scratch.address;
        self.scratch.push(scratch);
        Ok(address)
    }

    /// Frees the memory once all that is now on the stream has run.
    pub(crate) fn free(self) -> Result<()> {
        self.scratch.into_iter().try_for_each(|scratch| scratch.free_after(self.stream))
    }
}
