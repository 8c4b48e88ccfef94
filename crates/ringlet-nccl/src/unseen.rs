//! Faults that may have left garbage on a GPU, and that the program has not been told of.
//!
//! A call returns before the GPU has run it, and a graph's replay is no call at all. So a program
//! can read an aborted call's output and never come to where the error would be raised.

use std::io::{self, Write};
use std::sync::Once;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_sys::exit;
use ringlet_work::{Deadline, Error, UNINTERRUPTED};

use crate::ffi::Libraries;
use crate::wait::poll;

/// How long a program that may be replaying garbage has, to come upon the error.
const GRACE: Duration = Duration::from_secs(10);
const STATUS: i32 = 1;
const REMEDY: &str = "RINGLET_EXIT_ON_GPU_FAULT=0 prevents this";

struct Faults {
    /// Each as the GPU's calls raise it, and as the CPU's do.
    unseen: Vec<[Error; 2]>,
    /// A call on the CPU may raise a fault before the watchdog has come to it.
    seen_lately: Vec<(Error, Deadline)>,
}

static FAULTS: Mutex<Faults> = Mutex::new(Faults { unseen: Vec::new(), seen_lately: Vec::new() });

/// Whether both tell of one event. A lost rank breaks many groups, and is news only once; a
/// `wait(timeout)` that expires breaks none.
fn are_alike(a: &Error, b: &Error) -> bool {
    let kind = |error: &Error| match error {
        Error::PeerTimeout { waited, .. } => (std::mem::discriminant(error), *waited),
        _ => (std::mem::discriminant(error), Duration::ZERO),
    };
    kind(a) == kind(b) && a.ranks().iter().any(|rank| b.ranks().contains(rank))
}

/// Notes that the program has been given `error`, or has given its group up.
pub fn acknowledge(error: &Error) {
    if error.ranks().is_empty() || !Libraries::are_in_use() {
        return;
    }
    let Faults { unseen, seen_lately } = &mut *FAULTS.lock();
    unseen.retain(|forms| !forms.iter().any(|form| are_alike(form, error)));
    seen_lately.retain(|(seen, until)| !until.expired() && !are_alike(seen, error));
    seen_lately.push((error.clone(), Deadline::after(GRACE)));
}

/// Whether the process is to end with a failure, whatever the program says.
fn has_unseen_fault() -> bool {
    Libraries::are_in_use() && !FAULTS.lock().unseen.is_empty()
}

/// Python's log needs the GIL and a call into ringlet, and neither may come.
pub(crate) fn print(text: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("ringlet: {text}\n").as_bytes());
}

/// Unless the program sees the fault, its exit status is a failure. If it `may_be_replaying` a
/// graph of the group, it is not left to run to its end.
pub(crate) fn insist(forms: [Error; 2], may_be_replaying: bool) {
    let Faults { unseen, seen_lately } = &mut *FAULTS.lock();
    let covers = |seen| forms.iter().any(|form| are_alike(form, seen));
    if seen_lately.iter().any(|(seen, until)| !until.expired() && covers(seen)) {
        return;
    }
    unseen.push(forms.clone());
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| exit::at_exit(fail_if_unseen));
    let watch = move || {
        let seen = || (!FAULTS.lock().unseen.contains(&forms)).then_some(Ok(()));
        if poll(Deadline::after(GRACE), UNINTERRUPTED, seen).is_none() {
            end_process("a CUDA graph cannot raise the error above, and no call has in 10 s");
        }
    };
    if may_be_replaying {
        let _ = thread::Builder::new().name("ringlet-nccl".to_owned()).spawn(watch);
    }
}

/// For the process's last moment.
pub extern "C" fn fail_if_unseen() {
    if has_unseen_fault() {
        end_process("the program never saw the error above");
    }
}

pub(crate) fn end_process(why: &str) -> ! {
    print(format_args!("{why}, so the process ends with status {STATUS}. {REMEDY}."));
    exit::now(STATUS)
}
