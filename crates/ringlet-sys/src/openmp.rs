//! The OpenMP runtime that the process has loaded, as torch does. Its threads spin between
//! operators, so threads of our own would fight them for the cores.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::mem::transmute;

type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type Count = unsafe extern "C" fn() -> c_int;

/// GNU's entry points, which Intel's and LLVM's runtimes have too.
#[derive(Clone, Copy)]
pub struct OpenMp {
    parallel: Parallel,
    max_threads: Count,
    thread_num: Count,
}

struct Region<'a> {
    runtime: OpenMp,
    own: *mut (dyn FnMut() + 'a),
    others: &'a (dyn Fn() + Sync),
}

impl OpenMp {
    /// The runtime that torch's own calls bind to.
    pub fn find() -> Option<Self> {
        // SAFETY: the names are C strings, and functions of these names have these types in every
        // runtime. Python unloads no library.
        unsafe {
            let [parallel, max_threads, thread_num] =
                [c"GOMP_parallel", c"omp_get_max_threads", c"omp_get_thread_num"]
                    .map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
            Some(Self {
                parallel: transmute::<*mut c_void, Option<Parallel>>(parallel)?,
                max_threads: transmute::<*mut c_void, Option<Count>>(max_threads)?,
                thread_num: transmute::<*mut c_void, Option<Count>>(thread_num)?,
            })
        }
    }

    /// The size of this thread's team, which `torch.set_num_threads` sets.
    pub fn threads(self) -> usize {
        // SAFETY: it only reads a setting.
        unsafe { (self.max_threads)() }.max(1) as usize
    }

    /// Runs `own` on this thread and `others` on the rest of its team, which may be nobody, and
    /// waits for them. Neither may panic. In a forked process GNU's runtime may hang here.
    pub fn parallel(self, own: &mut dyn FnMut(), others: &(dyn Fn() + Sync)) {
        extern "C" fn run(region: *mut c_void) {
            // SAFETY: `parallel` passes its own `Region`, and outlasts every call of this. Only
            // thread 0, which is its caller, touches `own`.
            unsafe {
                let region = &*region.cast::<Region<'_>>();
                if (region.runtime.thread_num)() == 0 { (*region.own)() } else { (region.others)() }
            }
        }
        let mut region = Region { runtime: self, own, others };
        // SAFETY: see `run`. It asks for the whole team, since GNU's ends any threads left out.
        unsafe { (self.parallel)(run, (&raw mut region).cast(), 0, 0) };
    }
}
