//! Device memory, at addresses that no process can map, and the host memory that a GPU can reach.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::control::violation;

/// What new memory holds, so that a result that relies on zeros is wrong.
const JUNK: u8 = 0xA5;

enum Block {
    Device { device: i32, bytes: Vec<u8>, is_pooled: bool },
    Host(&'static mut [u8]),
}

type Blocks = BTreeMap<u64, Block>;

static BLOCKS: Mutex<Blocks> = Mutex::new(BTreeMap::new());

impl Block {
    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Device { bytes, .. } => bytes,
            Self::Host(bytes) => bytes,
        }
    }
}

/// No address is given out twice, and a gap lies between any two blocks.
fn add(mut block: Block) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 60);
    let len = block.bytes().len() as u64;
    let address = NEXT.fetch_add((len + 1).next_multiple_of(256), Ordering::Relaxed);
    BLOCKS.lock().insert(address, block);
    address
}

pub(crate) fn allocate(len: usize, device: i32, is_pooled: bool) -> u64 {
    add(Block::Device { device, bytes: vec![JUNK; len], is_pooled })
}

pub(crate) fn register(host: &'static mut [u8]) {
    add(Block::Host(host));
}

/// Where a GPU finds the registered memory that begins at `host`.
pub(crate) fn mapping_of(host: usize) -> Option<u64> {
    let begins_there =
        |block: &Block| matches!(block, Block::Host(bytes) if bytes.as_ptr().addr() == host);
    BLOCKS.lock().iter().find(|(_, block)| begins_there(block)).map(|(&address, _)| address)
}

pub(crate) fn free(address: u64) {
    if BLOCKS.lock().remove(&address).is_none() {
        violation(0, format!("{address:#x} was freed, but is not an allocation"));
    }
}

pub(crate) fn live() -> usize {
    BLOCKS.lock().values().filter(|block| matches!(block, Block::Device { .. })).count()
}

/// The GPU whose memory holds `address`, and whether it comes from a stream-ordered pool.
pub(crate) fn origin_of(address: u64) -> Option<(i32, bool)> {
    match BLOCKS.lock().range(..=address).next_back()? {
        (start, &Block::Device { device, ref bytes, is_pooled }) => {
            (address - start < bytes.len() as u64).then_some((device, is_pooled))
        }
        (_, Block::Host(_)) => None,
    }
}

fn access(blocks: &mut Blocks, address: u64, len: usize, act: impl FnOnce(&mut [u8])) {
    let block = blocks.range_mut(..=address).next_back();
    match block.and_then(|(start, block)| {
        block.bytes().get_mut((address - start) as usize..)?.get_mut(..len)
    }) {
        Some(bytes) => act(bytes),
        None if len == 0 => {}
        None => drop(violation(
            0,
            format!("the GPU touched {len} bytes at {address:#x}, which are not allocated"),
        )),
    }
}

pub(crate) fn read(address: u64, len: usize) -> Vec<u8> {
    let mut copy = vec![JUNK; len];
    access(&mut BLOCKS.lock(), address, len, |bytes| copy.copy_from_slice(bytes));
    copy
}

pub(crate) fn write(address: u64, data: &[u8]) {
    access(&mut BLOCKS.lock(), address, data.len(), |bytes| bytes.copy_from_slice(data));
}

/// What `strided.ptx` does with its argument, read here as words, by the kernel's own offsets.
pub(crate) fn strided_copy(job: &[u64]) {
    let &[array, packed, first, count, width, unpack, even_mask, odd_mask, rank, ref dims @ ..] =
        job
    else {
        return;
    };
    let (blocks, len) = (&mut BLOCKS.lock(), width as usize);
    for word in 0..count {
        let (mut there, mut index) = (array, first + word);
        let mask = if index % 2 == 0 { even_mask } else { odd_mask };
        for dim in dims.chunks(2).take(rank as usize) {
            there = there.wrapping_add((index % dim[0]).wrapping_mul(dim[1]));
            index /= dim[0];
        }
        let here = packed + word * width;
        if there % width != 0 || here % width != 0 {
            violation(
                0,
                format!("a word of {width} bytes at {there:#x} or {here:#x} is misaligned"),
            );
        }
        let (from, to) = if unpack == 0 { (there, here) } else { (here, there) };
        let mut value = [0; 8];
        access(blocks, from, len, |bytes| value[..len].copy_from_slice(bytes));
        let value = (u64::from_le_bytes(value) ^ mask).to_le_bytes();
        access(blocks, to, len, |bytes| bytes.copy_from_slice(&value[..len]));
    }
}
