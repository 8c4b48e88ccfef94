//! The platform layer: every system call that the standard library does not make for ringlet.

pub mod descriptors;
pub mod event;
pub mod exit;
pub mod fork;
pub mod heap;
pub mod host;
pub mod memory;
pub mod openmp;
pub mod process;
pub mod sigint;
pub mod socket;

/// The flag with which `dlopen` finds only a library that the process has loaded already.
pub const RTLD_NOLOAD: std::ffi::c_int = libc::RTLD_NOLOAD;

/// Bytes from the operating system's generator.
pub fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(std::io::Error::other)?;
    Ok(bytes)
}
