//! Shields the kernels from a thread's floating-point mode.
//!
//! `torch.set_flush_denormal(True)`, or loading a library built with `-ffast-math`, makes one
//! thread of one rank flush subnormals to zero. Its sums would then differ from the other ranks'.
#![allow(unsafe_code)]

/// Until dropped, the thread keeps subnormals and rounds to nearest.
pub(crate) struct DefaultFloatMode {
    previous: register::Bits,
}

impl DefaultFloatMode {
    #[inline]
    pub fn enter() -> Self {
        let previous = register::read();
        if previous & register::UNUSUAL != 0 {
            // SAFETY: this only clears mode bits, towards the mode that Rust assumes.
            unsafe { register::write(previous & !register::UNUSUAL) };
        }
        Self { previous }
    }
}

impl Drop for DefaultFloatMode {
    #[inline]
    fn drop(&mut self) {
        if self.previous & register::UNUSUAL != 0 {
            // SAFETY: this puts back the mode that the caller was already running in.
            unsafe { register::write(self.previous) };
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Bits = u32;
    /// MXCSR's flush-to-zero, rounding and denormals-are-zero fields.
    pub const UNUSUAL: Bits = 1 << 15 | 3 << 13 | 1 << 6;

    #[inline]
    pub fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: the instruction writes four bytes, to `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits
    }

    pub unsafe fn write(bits: Bits) {
        // SAFETY: the instruction reads four bytes, from `bits`; the caller vouches for the mode.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Bits = u64;
    /// FPCR's flush-to-zero and rounding fields.
    pub const UNUSUAL: Bits = 1 << 24 | 3 << 22;

    #[inline]
    pub fn read() -> Bits {
        let bits;
        // SAFETY: reading FPCR has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    pub unsafe fn write(bits: Bits) {
        // SAFETY: the caller vouches for the mode.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack, preserves_flags)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Bits = u32;
    pub const UNUSUAL: Bits = 1;

    pub fn read() -> Bits {
        0
    }

    pub unsafe fn write(_: Bits) {}
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use super::register;
    use crate::{DType, ReduceOp, Reducer, Source};

    #[test]
    fn a_thread_that_flushes_subnormals_gets_the_same_sums_and_keeps_its_mode() {
        let smallest = 1u32.to_ne_bytes().repeat(100);
        let mut sums = smallest.clone();
        let reducer = Reducer::new(DType::F32, ReduceOp::Sum).unwrap();
        let usual = register::read();
        // SAFETY: the test itself does no arithmetic on floats in the unusual mode.
        unsafe { register::write(usual | register::UNUSUAL) };
        reducer.reduce(&mut sums, &[Source::Destination, Source::Bytes(&smallest)], &[]);
        let after = register::read();
        // SAFETY: this is the mode that the thread started in.
        unsafe { register::write(usual) };
        assert_eq!(sums, 2u32.to_ne_bytes().repeat(100));
        assert_eq!(after & register::UNUSUAL, register::UNUSUAL);
    }
}
