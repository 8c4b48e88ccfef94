//! Device memory, at addresses that no process can map.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::control::violation;

/// What new memory holds, so that a result that relies on zeros is wrong.
const JUNK: u8 = 0xA5;

struct Block {
    device: i32,
    bytes: Vec<u8>,
}

static BLOCKS: Mutex<BTreeMap<u64, Block>> = Mutex::new(BTreeMap::new());

/// No address is given out twice, and a gap lies between any two blocks.
pub(crate) fn allocate(len: usize, device: i32) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 60);
    let address = NEXT.fetch_add((len as u64 + 1).next_multiple_of(256), Ordering::Relaxed);
    BLOCKS.lock().insert(address, Block { device, bytes: vec![JUNK; len] });
    address
}

pub(crate) fn free(address: u64) {
    if BLOCKS.lock().remove(&address).is_none() {
        violation(0, format!("{address:#x} was freed, but is not an allocation"));
    }
}

pub(crate) fn live() -> usize {
    BLOCKS.lock().len()
}

pub(crate) fn device_of(address: u64) -> Option<i32> {
    let blocks = BLOCKS.lock();
    let (start, block) = blocks.range(..=address).next_back()?;
    (address - start < block.bytes.len() as u64).then_some(block.device)
}

fn access(address: u64, len: usize, act: impl FnOnce(&mut [u8])) {
    let mut blocks = BLOCKS.lock();
    let block = blocks.range_mut(..=address).next_back();
    match block.and_then(|(start, block)| {
        block.bytes.get_mut((address - start) as usize..)?.get_mut(..len)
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
    access(address, len, |bytes| copy.copy_from_slice(bytes));
    copy
}

pub(crate) fn write(address: u64, data: &[u8]) {
    access(address, data.len(), |bytes| bytes.copy_from_slice(data));
}

/// What `strided.ptx` does with its argument, read here as words, by the kernel's own offsets.
pub(crate) fn strided_copy(job: &[u64]) {
    let &[array, packed, first, count, width, unpack, even_mask, odd_mask, rank, ref dims @ ..] =
        job
    else {
        return;
    };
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
        let mut bytes = read(from, width as usize);
        bytes.iter_mut().zip(mask.to_le_bytes()).for_each(|(byte, mask)| *byte ^= mask);
        write(to, &bytes);
    }
}
