//! Calls whose status becomes a `Result` that names the function.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::ptr;

use ringlet_work::{Error, Result};

use super::raw;

/// Calls a function of a table and checks its status. It is as unsafe as the function.
macro_rules! checked {
    ($table:expr, $function:ident($($argument:expr),*)) => {
        $table.check(stringify!($function), ($table.$function)($($argument),*))
    };
}
pub(super) use checked;

impl raw::Driver {
    #[inline]
    pub(super) fn check(&self, function: &str, status: raw::CUresult) -> Result<()> {
        if status == raw::CUDA_SUCCESS { Ok(()) } else { Err(self.explain(function, status)) }
    }

    #[cold]
    fn explain(&self, function: &str, status: raw::CUresult) -> Error {
        let mut message = ptr::null();
        // SAFETY: the driver stores null or a static string.
        let message = unsafe {
            (self.cuGetErrorString)(status, &mut message);
            text(message)
        };
        Error::System(format!("{function} failed with CUDA error {status}: {message}"))
    }
}

impl raw::Nccl {
    /// `ncclInProgress` passes: whoever may get it goes on to poll the communicator.
    #[inline]
    pub(super) fn check(&self, function: &str, status: raw::ncclResult_t) -> Result<()> {
        match status {
            raw::ncclSuccess | raw::ncclInProgress => Ok(()),
            _ => Err(self.explain(function, status)),
        }
    }

    #[cold]
    fn explain(&self, function: &str, status: raw::ncclResult_t) -> Error {
        // SAFETY: both return static strings, and the last error belongs to no communicator.
        let (message, last) = unsafe {
            (
                text((self.ncclGetErrorString)(status)),
                text((self.ncclGetLastError)(ptr::null_mut())),
            )
        };
        let last = if last.is_empty() { last } else { format!("\nNCCL's last warning: {last}") };
        Error::System(format!("{function} failed with NCCL error {status}: {message}{last}"))
    }
}

/// # Safety
/// `string` is null or a C string.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let string = (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) });
    string.map(|string| string.to_string_lossy().trim().to_owned()).unwrap_or_default()
}
