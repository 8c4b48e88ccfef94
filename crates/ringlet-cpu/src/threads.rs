//! The threads that a large collective may use, besides its caller's.

use std::cell::Cell;
use std::thread;

use ringlet_sys::fork;
use ringlet_sys::openmp::OpenMp;

/// A call that the worker runs goes on beside the computation, and gets this part of its cores.
const WORKER_SHARE: usize = 8;

thread_local!(static IS_WORKER: Cell<bool> = const { Cell::new(false) });

/// Marks this thread as a group's worker.
pub(crate) fn become_worker() {
    IS_WORKER.set(true);
}

pub(crate) fn is_worker() -> bool {
    IS_WORKER.get()
}

/// What a rank may use.
#[derive(Clone, Copy)]
pub(crate) struct Threads {
    setting: Option<usize>,
    /// Its share of the machine, or fewer if it computes on fewer.
    cores: usize,
    openmp: Option<OpenMp>,
    /// GNU's runtime would wait for its parent's threads.
    is_forked: bool,
}

/// The threads for one call.
#[derive(Clone, Copy)]
pub(crate) struct Team {
    pub(crate) size: usize,
    /// Without it, they are started for the call.
    openmp: Option<OpenMp>,
}

impl Threads {
    pub(crate) fn new(setting: Option<usize>, cores: usize) -> Self {
        if setting.unwrap_or(cores) == 1 {
            return Self { setting, cores: 1, openmp: None, is_forked: false };
        }
        let openmp = OpenMp::find();
        let asked = std::env::var("OMP_NUM_THREADS").ok().filter(|_| openmp.is_none());
        let asked = asked.and_then(|list| list.split(',').next()?.trim().parse().ok());
        let cores = asked.map_or(cores, |asked: usize| asked.clamp(1, cores));
        Self { setting, cores, openmp, is_forked: fork::is_forked() }
    }

    /// For a call that runs on this thread now.
    pub(crate) fn team(self) -> Team {
        let computing = self.openmp.map_or(self.cores, OpenMp::threads);
        let share = if IS_WORKER.get() { WORKER_SHARE } else { 1 };
        let size = self.setting.unwrap_or(self.cores.min(computing).div_ceil(share));
        let has_team = size <= computing && !IS_WORKER.get() && !self.is_forked;
        Team { size, openmp: self.openmp.filter(|_| has_team) }
    }
}

impl Team {
    /// How many times longer it takes to set a thread to work than with OpenMP.
    pub(crate) fn start_cost(self) -> usize {
        if self.openmp.is_some() { 1 } else { 8 }
    }

    /// Runs `own` here and `help` on other threads, and waits for them. It aims at `helpers` of
    /// them, but there may be more or none. Neither may panic.
    pub(crate) fn run(self, helpers: usize, own: &mut dyn FnMut(), help: &(dyn Fn() + Sync)) {
        if let Some(openmp) = self.openmp {
            return openmp.parallel(own, help);
        }
        thread::scope(|scope| {
            let start = |_| {
                thread::Builder::new().name("ringlet-lane".into()).spawn_scoped(scope, help).ok()
            };
            let started: Vec<_> = (0..helpers).filter_map(start).collect();
            own();
            // The scope alone would not wait for the threads to be gone.
            started.into_iter().for_each(|thread| drop(thread.join()));
        });
    }
}
