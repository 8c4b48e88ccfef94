//! How ranks make a communicator. They meet on the CPU side first, where one that is missing can
//! be named, and learn there whether any share a GPU, which NCCL would refuse.

use std::collections::HashMap;
use std::env;
use std::sync::{Arc, Once};
use std::time::Duration;

use ringlet_call::{OpType, RankInfo, stable_hash};
use ringlet_work::{CallSite, Deadline, Error, Interrupt, Rank, Result};

use crate::communicator::Communicator;
use crate::ffi::{Comm, Config, Patience, UniqueId};
use crate::out_of_band::{OobBuffer, Topic};
use crate::peers::{Completion, at_site};
use crate::release;
use crate::wait::poll;
use crate::watchdog::Watchdog;

const NO_PARTNER: &str = "it has not made its side of this first message between the two. Without \
                          `device_id=`, a lone CUDA send matches only a lone receive, and a batched \
                          one a batched one";
const STUCK_IN_INIT: &str = "every rank came, but NCCL could not connect them; NCCL_DEBUG=INFO \
                             shows how far it got";
/// How long a split waits for its parent's calls to finish. One may need a call that comes later.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// The whole group, or this rank and `partner`, in the call at `site`.
pub(crate) struct Meeting<'a> {
    pub(crate) watchdog: &'a Watchdog,
    pub(crate) partner: Option<Rank>,
    pub(crate) site: CallSite,
    pub(crate) timeout: Duration,
    pub(crate) interrupt: Interrupt<'a>,
}

impl Meeting<'_> {
    /// Their communicator, which is `split` if all have one. `None` if some share a GPU.
    pub(crate) fn join(&self, split: Option<Comm>) -> Result<Option<Arc<Communicator>>> {
        let (watchdog, gpu) = (self.watchdog, self.watchdog.gpu);
        let own = [&[u8::from(split.is_some())], &gpu.uuid[..], &self.nccl_host().to_ne_bytes()];
        let all = self.all_gather(&own.concat())?;
        if self.any_share_a_gpu(all.iter().map(|theirs| &theirs[1..])) {
            return Ok(None);
        }
        let adopt = |comm| watchdog.adopt(Communicator::new(watchdog, comm, self.partner)?);
        match split {
            Some(comm) if all.iter().all(|theirs| theirs[0] == 1) => return adopt(comm).map(Some),
            unused => unused.into_iter().for_each(release::discard),
        }
        let id = self.agree_on_id()?;
        // Adopted first, so that a fault aborts the init too.
        let communicator = adopt(Comm::new(gpu, watchdog.options.config.clone()))?;
        self.in_nccl(|patience| communicator.comm.init(id, self.rank_info(), patience))?;
        Ok(Some(communicator))
    }

    /// See [`Comm::split`]. `None` on all ranks if `parent` is busy on any.
    pub(crate) fn split(
        &self,
        parent: &Communicator,
        color_and_key: (usize, usize),
        config: Config,
    ) -> Result<Option<Comm>> {
        let idle = || (!self.watchdog.sweep()).then_some(Ok(()));
        let is_idle =
            poll(Deadline::after(DRAIN_TIME), self.interrupt, idle).transpose()?.is_some();
        if self.all_gather(&[is_idle.into()])?.contains(&vec![0]) {
            return Ok(None);
        }
        self.in_nccl(|patience| parent.split(color_and_key, config, patience)).map(Some)
    }

    /// Breaks the group, and returns what to raise.
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.watchdog.fail_call(error, self.site.clone(), self.partner)
    }

    fn rank_info(&self) -> RankInfo {
        let whole = self.watchdog.peers.rank_info();
        let in_pair = |partner| RankInfo { rank: usize::from(whole.rank > partner), size: 2 };
        self.partner.map_or(whole, in_pair)
    }

    /// By these variables a user has NCCL take ranks on one GPU for ranks on several.
    fn nccl_host(&self) -> u64 {
        let is_allowed = env::var("NCCL_MULTI_RANK_GPU_ENABLE").is_ok_and(|it| it.trim() == "1");
        stable_hash((env::var_os("NCCL_HOSTID"), is_allowed.then(|| self.rank_info().rank)))
    }

    fn any_share_a_gpu<'a>(&self, gpus: impl Iterator<Item = &'a [u8]>) -> bool {
        let (peers, mut seen) = (&self.watchdog.peers, HashMap::new());
        let mut pairs =
            gpus.zip(0..).filter_map(|(gpu, rank)| Some([seen.insert(gpu, rank)?, rank]));
        let Some(pair) = pairs.next() else { return false };
        // A forgotten `set_device` looks just the same, and would only be slow.
        static WARNED: Once = Once::new();
        if self.rank_info().rank == 0 {
            let ranks = self.partner.map_or(pair, |partner| [peers.rank_info().rank, partner]);
            WARNED.call_once(|| {
                log::warn!(
                    "group {:?}: {} share a GPU, which NCCL does not allow, so CUDA arrays go \
                     through the host. If each has a GPU of its own, call `torch.cuda.set_device`",
                    peers.name(),
                    peers.named(&ranks)
                );
            });
        }
        true
    }

    fn agree_on_id(&self) -> Result<UniqueId> {
        let (libraries, leads) = (self.watchdog.gpu.libraries, self.rank_info().rank == 0);
        let own = if leads { UniqueId::new(libraries)?.0 } else { [0; _] };
        let bytes = if self.partner.is_some() {
            self.all_gather(&own)?.swap_remove(0)
        } else {
            let (buffer, from_0) = (OobBuffer::new(&own), (OpType::Broadcast, 0, Topic::Meeting));
            self.complete([buffer.pass(&*self.watchdog.peers, from_0, self.timeout)?])?;
            buffer.bytes()
        };
        bytes.try_into().map(UniqueId).or(Err(Error::bug()))
    }

    /// What each rank of the meeting passes, in their order.
    fn all_gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (peers, ours) = (&*self.watchdog.peers, OobBuffer::new(own));
        let Some(partner) = self.partner else {
            let all = OobBuffer::new(&own.repeat(peers.rank_info().size));
            self.complete([all.gather(peers, &ours, self.timeout)?])?;
            return Ok(all.bytes().chunks(own.len()).map(Vec::from).collect());
        };
        let theirs = OobBuffer::new(own);
        self.complete([
            ours.pass(peers, (OpType::Send, partner, Topic::Meeting), self.timeout)?,
            theirs.pass(peers, (OpType::Recv, partner, Topic::Meeting), self.timeout)?,
        ])?;
        let mut both = vec![theirs.bytes()];
        both.insert(self.rank_info().rank, own.into());
        Ok(both)
    }

    fn complete<const N: usize>(&self, completions: [Completion; N]) -> Result<()> {
        let (Self { watchdog, partner, site, .. }, peers) = (self, &self.watchdog.peers);
        // A collective times out by itself, and knows whom to name.
        let deadline = Deadline::after(partner.map_or(Duration::MAX, |_| self.timeout));
        completions.iter().try_for_each(|completion| {
            // The group's fault may be seen just before the answer that caused it.
            let ended = || completion().or_else(|| watchdog.fault().map(Err));
            let placed = || Some(ended()?.map_err(|error| at_site(site.clone(), error)));
            let late = || peers.timed_out(site.clone(), partner.as_slice(), deadline, NO_PARTNER);
            poll(deadline, self.interrupt, placed).unwrap_or_else(|| Err(late()))
        })
    }

    /// Runs a call of NCCL that waits for all ranks of the meeting.
    fn in_nccl<T>(&self, call: impl FnOnce(Patience<'_>) -> Result<T>) -> Result<T> {
        let (Self { watchdog, site, .. }, peers) = (self, &self.watchdog.peers);
        let (others, deadline) = (peers.others(self.partner), Deadline::after(self.timeout));
        let check = &|| {
            watchdog.check_fault()?;
            match peers.lost_among(&others) {
                Some(lost) => Err(at_site(site.clone(), lost)),
                None if deadline.expired() => {
                    Err(peers.timed_out(site.clone(), &others, deadline, STUCK_IN_INIT))
                }
                None => Ok(()),
            }
        };
        call(Patience { check, interrupt: self.interrupt })
    }
}
