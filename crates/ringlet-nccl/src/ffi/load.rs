//! Finds the CUDA driver and NCCL. Nothing is linked, so ringlet runs where neither exists.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::fmt::Write as _;
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};
use ringlet_sys::{RTLD_NOLOAD, fork};
use ringlet_work::{Error, Result};

use super::checked::checked;
use super::raw;

/// The release that torch 2.11 brings.
const OLDEST_NCCL: i32 = 22809;
const GET_DRIVER: &str = "Install NVIDIA's driver, for CUDA 12 or newer; in a container, pass the \
                          GPU in (docker run --gpus all).";
const GET_NCCL: &str = "Install a CUDA build of torch 2.11 or newer, which brings NCCL, or put \
                        libnccl.so.2 of NCCL 2.28.9 or newer on LD_LIBRARY_PATH.";

/// The driver and NCCL, loaded for the life of the process.
pub struct Libraries {
    pub(super) driver: raw::Driver,
    pub(super) nccl: raw::Nccl,
    generation: u64,
}

static LOADED: OnceLock<Libraries> = OnceLock::new();

impl Libraries {
    /// Takes the file names or paths of each, best first. One that the process has loaded already
    /// wins, since two copies of NCCL do not get along.
    /// The first search that succeeds settles the libraries for the process.
    ///
    /// # Safety
    /// What they name must be the CUDA driver and NCCL, or have their interface.
    pub unsafe fn load(driver: &[PathBuf], nccl: &[PathBuf]) -> Result<&'static Self> {
        if let Some(loaded) = LOADED.get() {
            return loaded.check_process().map(|()| loaded);
        }
        // SAFETY: the caller's promise, and `open` never unloads a library.
        let loaded = unsafe {
            let nccl = bind_nccl(open("NCCL", nccl, GET_NCCL)?)?;
            let driver = bind_driver(open("the CUDA driver", driver, GET_DRIVER)?)?;
            Self { driver, nccl, generation: fork::generation() }
        };
        Ok(LOADED.get_or_init(|| loaded))
    }

    /// Whether this process has loaded them. A forked child has not.
    pub(crate) fn are_in_use() -> bool {
        LOADED.get().is_some_and(|loaded| loaded.generation == fork::generation())
    }

    /// Refuses a forked child, which can use none of its parent's CUDA state.
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.generation == fork::generation() {
            return Ok(());
        }
        let message = "this process was forked from one that had used CUDA, so it cannot; start \
                       it with the \"spawn\" method";
        Err(Error::System(message.to_owned()))
    }

    /// The ordinal of this thread's GPU; as in CUDA's runtime, 0 if it has chosen none.
    pub fn current_device(&self) -> i32 {
        let mut device = 0;
        // SAFETY: `device` is an int to write. It is left alone on failure.
        unsafe { (self.driver.cuCtxGetDevice)(&mut device) };
        device
    }

    /// The ordinal of the GPU whose memory holds `address`, if any does.
    pub fn device_of(&self, address: usize) -> Option<i32> {
        let mut ordinal = 0i32;
        let (value, which) = ((&raw mut ordinal).cast(), raw::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
        // SAFETY: the attribute is an int, and the address is only looked up.
        let status = unsafe { (self.driver.cuPointerGetAttribute)(value, which, address as u64) };
        (status == raw::CUDA_SUCCESS).then_some(ordinal)
    }
}

type Opened<'a> = (&'static Library, &'a PathBuf);

/// # Safety
/// The candidates' initialisers must be safe to run.
unsafe fn open<'a>(what: &str, candidates: &'a [PathBuf], remedy: &str) -> Result<Opened<'a>> {
    let mut tried = String::new();
    for only_if_loaded in [RTLD_NOLOAD, 0] {
        for path in candidates {
            // SAFETY: the caller's promise.
            match unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_LOCAL | only_if_loaded) } {
                Ok(library) => return Ok((Box::leak(Box::new(library)), path)),
                Err(why) if only_if_loaded == 0 => {
                    let _ = write!(tried, "\n  {}", why.source().unwrap_or(&why));
                }
                Err(_) => {}
            }
        }
    }
    Err(Error::System(format!("CUDA arrays need {what}, which was not found:{tried}\n{remedy}")))
}

/// # Safety
/// The library is NCCL.
unsafe fn bind_nccl((library, path): Opened<'_>) -> Result<raw::Nccl> {
    let unfit = |why| Error::System(format!("{} {why}. {GET_NCCL}", path.display()));
    let missing = |symbol| unfit(format!("has no {symbol}"));
    let mut version = 0;
    // SAFETY: the caller's promise; `version` is an int to write.
    unsafe { (raw::NcclVersion::bind(library).map_err(missing)?.ncclGetVersion)(&mut version) };
    if version < OLDEST_NCCL {
        // Up to 2.8 the minor version had one digit.
        let major = if version < 10000 { 1000 } else { 10000 };
        let (major, minor, patch) = (version / major, version % major / 100, version % 100);
        return Err(unfit(format!("is NCCL {major}.{minor}.{patch}, which is too old")));
    }
    // SAFETY: the caller's promise.
    unsafe { raw::Nccl::bind(library) }.map_err(missing)
}

/// # Safety
/// The library is the CUDA driver.
unsafe fn bind_driver((library, path): Opened<'_>) -> Result<raw::Driver> {
    let unfit = |why| Error::System(format!("{} {why}. {GET_DRIVER}", path.display()));
    // SAFETY: the caller's promise.
    let driver = unsafe { raw::Driver::bind(library) }
        .map_err(|symbol| unfit(format!("is too old: it has no {symbol}")))?;
    // SAFETY: it takes no pointer.
    unsafe { checked!(driver, cuInit(0)) }.map_err(|why| unfit(format!("is unusable: {why}")))?;
    Ok(driver)
}
