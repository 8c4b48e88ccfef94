//! A side of a call in memory that the call itself owns.

use ringlet_work::{Error, Result};

use crate::location::Location;
use crate::side::Side;
use crate::{Call, overlap};

impl Call {
    /// Makes `memory` the output of a call that learns its size from a peer. It has no input.
    pub fn receive_into(&mut self, memory: Vec<u8>) {
        (self.input, self.output) = (Side::default(), self.adopt(memory));
    }

    /// Ends the call, and gives back what [`Call::receive_into`] took.
    pub fn into_received(self) -> Vec<u8> {
        self.allocated
    }

    /// Has a send read from a copy, if `receive` may overwrite its input.
    pub fn copy_input_apart_from(&mut self, receive: &Self) -> Result<()> {
        if !overlap::may_meet(&self.input.pieces, &receive.output.pieces) {
            return Ok(());
        }
        let (mut copy, len) = (Vec::new(), self.input.len);
        copy.try_reserve_exact(len)
            .map_err(|cause| Error::system(format!("allocate {len} bytes"), cause))?;
        copy.resize(len, 0);
        self.input().read(&mut copy);
        (self.input, self.output) = (self.adopt(copy), Side::default());
        Ok(())
    }

    /// The caller replaces both sides, since either may lie in the memory that this frees.
    fn adopt(&mut self, memory: Vec<u8>) -> Side {
        self.allocated = memory;
        let (start, mut side) = (self.allocated.as_mut_ptr().expose_provenance(), Side::default());
        Location::flat(start, self.allocated.len()).to_pieces().for_each(|piece| side.push(piece));
        side
    }
}
