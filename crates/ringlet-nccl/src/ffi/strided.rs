//! Packs and unpacks strided device memory with the kernel in `strided.ptx`, which the driver
//! compiles for whatever GPU there is.
#![allow(unsafe_code)]

use std::ptr;

use ringlet_call::{DType, Direction, Lazy, Strides};
use ringlet_work::{Error, Result};

use super::checked::checked;
use super::gpu::{created, pointer};
use super::{Gpu, Stream, raw};

const SOURCE: &str = concat!(include_str!("strided.ptx"), "\0");
const THREADS: u64 = 256;
/// Enough to fill any GPU; each thread loops.
const MOST_BLOCKS: u64 = 4096;
/// No array has more, as each one at least doubles the number of its elements.
const MOST_DIMS: usize = 64;

/// The kernel's argument. It copies `count` words, from word `first` in the array's index order.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct StridedCopy {
    array: u64,
    packed: u64,
    first: u64,
    count: u64,
    /// Bytes in a word.
    width: u64,
    /// 0 packs, and 1 unpacks.
    unpacks: u64,
    /// Bits to flip in even and in odd words: the signs of a lazy view.
    masks: [u64; 2],
    rank: u64,
    /// The extent in words and the stride in bytes of each dimension, innermost first.
    dims: [[i64; 2]; MOST_DIMS],
}

const _: () = assert!(size_of::<StridedCopy>() == 1096, "strided.ptx declares this size");

impl StridedCopy {
    pub(crate) fn new(
        array: &Strides,
        dtype: DType,
        packed: usize,
        way: Direction,
    ) -> Result<Self> {
        let (width, masks) = if array.lazy == Lazy::default() {
            let strides = array.dims.iter().map(|&(_, stride)| stride as usize);
            let places = [array.address, array.run, array.bytes.start, array.bytes.end, packed];
            let bits = strides.chain(places).fold(8, |bits, value| bits | value);
            (1 << bits.trailing_zeros(), [0, 0])
        } else {
            sign_bits(dtype, array.lazy)?
        };
        let run = (array.run / width, width as isize);
        let mut dims = [[1, 0]; MOST_DIMS];
        let mut rank = 0;
        let moving = [run].into_iter().chain(array.dims.iter().copied()).filter(|dim| dim.0 > 1);
        for (slot, (extent, stride)) in dims.iter_mut().zip(moving) {
            *slot = [extent as i64, stride as i64];
            rank += 1;
        }
        Ok(Self {
            array: array.address as u64,
            packed: packed as u64,
            first: (array.bytes.start / width) as u64,
            count: (array.bytes.len() / width) as u64,
            width: width as u64,
            unpacks: u64::from(way == Direction::Unpack),
            masks,
            rank: rank.max(1),
            dims,
        })
    }

    /// # Safety
    /// The array and the packed bytes are memory of `gpu` until the copy has run.
    pub(crate) unsafe fn enqueue(&self, gpu: &Gpu, stream: Stream) -> Result<()> {
        let kernel = pointer(gpu.strided_kernel.clone()?);
        let (blocks, threads) =
            (self.count.div_ceil(THREADS).min(MOST_BLOCKS) as u32, THREADS as u32);
        let mut argument = ptr::from_ref(self).cast_mut().cast();
        let (on, extra) = (stream.raw(), ptr::null_mut());
        // SAFETY: the kernel takes one `StridedCopy`, which the driver copies before it returns,
        // and touches only what the caller vouches for.
        unsafe {
            checked!(
                gpu.driver(),
                cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, on, &mut argument, extra)
            )
        }
    }
}

/// The width of a real number of `dtype`, and the sign bits that `lazy` flips in a pair of them.
fn sign_bits(dtype: DType, lazy: Lazy) -> Result<(usize, [u64; 2])> {
    let real = dtype.component().unwrap_or(dtype);
    if !matches!(real, DType::BF16 | DType::F16 | DType::F32 | DType::F64) {
        let message = format!("a lazily negated CUDA tensor of {dtype}; call resolve_neg() on it");
        return Err(Error::Type(format!("ringlet cannot take {message}")));
    }
    let sign = |flipped: bool| u64::from(flipped) << (real.size() * 8 - 1);
    let conjugated = lazy.conjugated && real != dtype;
    Ok((real.size(), [sign(lazy.negated), sign(lazy.negated != conjugated)]))
}

pub(super) fn load_kernel(driver: &raw::Driver) -> Result<usize> {
    let (source, name) = (SOURCE.as_ptr().cast(), c"ringlet_strided_copy".as_ptr());
    // SAFETY: both strings end in a null, and the module is never unloaded.
    unsafe {
        let module = created(|module| checked!(driver, cuModuleLoadData(module, source)))?;
        created(|kernel| checked!(driver, cuModuleGetFunction(kernel, pointer(module), name)))
    }
}
