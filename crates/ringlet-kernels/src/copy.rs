//! Copies that either leave their result in the cache or write it straight to memory.
#![allow(unsafe_code)]

/// What a copy does with the destination's cache lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cache {
    /// An ordinary copy.
    Keep,
    /// Skips reading each line from memory only to overwrite it.
    Bypass,
}

/// `memcpy` makes its own choice for longer ones, which measured a quarter slower.
const PIECE: usize = 128 << 10;

impl Cache {
    /// Copies `src` to `dst`, which has its length.
    #[inline]
    pub fn copy(self, dst: &mut [u8], src: &[u8]) {
        match self {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the processor has AVX.
            Self::Bypass if is_x86_feature_detected!("avx") => unsafe { stream(dst, src) },
            // Arm cores notice a run of whole-line writes by themselves.
            _ if dst.len() <= PIECE => dst.copy_from_slice(src),
            _ => {
                assert_eq!(dst.len(), src.len());
                let pieces = dst.chunks_mut(PIECE).zip(src.chunks(PIECE));
                pieces.for_each(|(dst, src)| dst.copy_from_slice(src));
            }
        }
    }
}

/// Starts to fetch the cache line of `address`, which need not be valid.
#[inline]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "a prefetch never faults")]
pub fn prefetch(address: *const u8) {
    // SAFETY: every x86-64 has SSE, and a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn stream(dst: &mut [u8], src: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    #[repr(C, align(64))]
    struct Line([__m256i; 2]);

    // SAFETY: any bytes are a valid `Line`.
    let (head, lines, tail) = unsafe { dst.align_to_mut::<Line>() };
    let (src_head, rest) = src.split_at(head.len());
    let (src_lines, src_tail) = rest.split_at(size_of_val(lines));
    head.copy_from_slice(src_head);
    tail.copy_from_slice(src_tail);
    // SAFETY: each load is of a 32-byte chunk, each store is to an aligned
    // vector, and the fence orders the stores before anything that follows.
    unsafe {
        for (line, bytes) in lines.iter_mut().zip(src_lines.chunks_exact(size_of::<Line>())) {
            for (vector, bytes) in line.0.iter_mut().zip(bytes.chunks_exact(32)) {
                _mm256_stream_si256(vector, _mm256_loadu_si256(bytes.as_ptr().cast()));
            }
        }
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bypassing_copies_exactly_at_any_alignment() {
        let src: Vec<u8> = (1..=255).collect();
        for (start, len) in (0..70).flat_map(|start| [0, 1, 63, 64, 200].map(|len| (start, len))) {
            let (mut dst, mut expected) = ([0; 300], [0; 300]);
            Cache::Bypass.copy(&mut dst[start..][..len], &src[3..][..len]);
            expected[start..][..len].copy_from_slice(&src[3..][..len]);
            assert_eq!(dst, expected);
        }
    }
}
