//! Runs one collective at a time over a group's transport, and says what went wrong if the ranks
//! disagree.

use ringlet_call::{
    Cache, Call, CallMetadata, CollectiveArgs, Collectives, Exit, Fingerprint, MismatchReport,
    OpType, Overlap, Span, SpanMut, explain_mismatch, stable_hash,
};
use ringlet_work::{Error, Result};

use super::topology;
use crate::membership::Membership;
use crate::monitor::CallMonitor;
use crate::work_state::WorkState;

#[derive(Default)]
pub(super) struct Executor {
    collectives: Option<Box<dyn Collectives>>,
}

/// A transport and the monitor of the call that is using it.
pub(super) struct Running<'a, 'w> {
    group: &'a Membership,
    collectives: &'a mut dyn Collectives,
    monitor: &'a mut CallMonitor<'w>,
}

impl Executor {
    /// Opens the transport, the first time.
    pub(super) fn running<'a, 'w>(
        &'a mut self,
        group: &'a Membership,
        monitor: &'a mut CallMonitor<'w>,
    ) -> Result<Running<'a, 'w>> {
        let collectives = match &mut self.collectives {
            Some(collectives) => collectives,
            empty => empty.insert(topology::open(group, monitor)?),
        };
        Ok(Running { group, collectives: collectives.as_mut(), monitor })
    }
}

impl Running<'_, '_> {
    /// Waits for all members, and checks that their settings let them work together.
    pub(super) fn init_barrier(&mut self) -> Result<()> {
        let fingerprint =
            Fingerprint { hash: stable_hash(self.group.settings.slot_size), balance: 0 };
        if self.agrees(&CollectiveArgs::barrier(fingerprint))? {
            return Ok(());
        }
        Err(Error::Value(format!(
            "group {:?}: the ranks disagree on `slot_size`; set it alike on all",
            self.group.name
        )))
    }

    pub(super) fn run(&mut self, call: &mut Call, work_state: Option<&WorkState>) -> Result<()> {
        let agreed = match call.op_type() {
            OpType::AllGatherUnsized => self.collect(call, work_state)?,
            _ if call.overlap() != Overlap::None => self.run_from_copy(call)?,
            _ => self.agrees(&CollectiveArgs::of(call, &mut Default::default()))?,
        };
        if agreed { Ok(()) } else { Err(self.explain(&call.metadata())?) }
    }

    /// Checks that every rank made the same call, which another engine runs.
    pub(super) fn compare(&mut self, call: &CallMetadata) -> Result<()> {
        let agreed = self.agrees(&CollectiveArgs::barrier(call.fingerprint))?;
        if agreed { Ok(()) } else { Err(self.explain(call)?) }
    }

    fn agrees(&mut self, collective: &CollectiveArgs<'_>) -> Result<bool> {
        match self.collectives.run(collective, self.monitor) {
            Err(Exit::Failed(error)) => Err(error),
            outcome => Ok(outcome.is_ok()),
        }
    }

    fn run_from_copy(&mut self, call: &mut Call) -> Result<bool> {
        let (mut copy, overlap) = (zeroed(call.input().len())?, call.overlap());
        call.input().read(&mut copy);
        let (copy, mut room) = (Span::of_mut(&mut copy), Default::default());
        let collective = CollectiveArgs::of(call, &mut room);
        let inputs = &copy.read_only().cut(collective.inputs.iter().map(|part| part.len()));
        if overlap == Overlap::Input {
            return self.agrees(&CollectiveArgs { inputs, ..collective });
        }
        // Only an all_reduce comes here, so the copy can take the result too.
        let agreed = self.agrees(&CollectiveArgs { inputs, outputs: &[copy], ..collective })?;
        collective.output().copy_from(Cache::Keep, copy.read_only());
        Ok(agreed)
    }

    /// Gathers the sizes, and then the bytes.
    fn collect(&mut self, call: &Call, work_state: Option<&WorkState>) -> Result<bool> {
        let own_len = (call.input().len() as u64).to_le_bytes();
        let Some(lens) = self.gather_records(own_len, call.fingerprint())? else {
            return Ok(false);
        };
        let parts = lens.into_iter().map(|len| zeroed(u64::from_le_bytes(len) as usize));
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        let outputs: Vec<_> = parts.iter_mut().map(|part| Span::of_mut(part)).collect();
        let agreed =
            self.agrees(&CollectiveArgs::internal(OpType::AllGather, &[call.input()], &outputs))?;
        if let Some(work_state) = work_state {
            *work_state.collected.lock() = parts;
        }
        Ok(agreed)
    }

    /// `None` if the ranks' fingerprints differ.
    fn gather_records<const N: usize>(
        &mut self,
        own: [u8; N],
        fingerprint: Fingerprint,
    ) -> Result<Option<Vec<[u8; N]>>> {
        let mut all = vec![[0; N]; self.group.rank_info.size];
        let (input, outputs) = ([Span::of(&own)], spans(&mut all));
        let gather = CollectiveArgs::internal(OpType::AllGather, &input, &outputs);
        let agreed = self.agrees(&CollectiveArgs { fingerprint, ..gather })?;
        Ok(agreed.then_some(all))
    }

    /// Every rank comes here from the same call, so they can go on to compare their calls in full.
    #[cold]
    fn explain(&mut self, call: &CallMetadata) -> Result<Error> {
        let size = self.group.rank_info.size;
        let mut offered = Vec::new();
        // Only ranks that made the same call have sizes to compare, which takes every pair.
        if self.agrees(&CollectiveArgs::barrier(Fingerprint { balance: 0, ..call.fingerprint }))? {
            let count_to = |rank| call.counts.get(rank).and_then(|&(to, _)| to).unwrap_or(0);
            let counts: Vec<_> = (0..size).map(count_to).map(u64::to_le_bytes).collect();
            offered.resize(size, [0; 8]);
            let inputs: Vec<_> = counts.iter().map(|count| Span::of(count)).collect();
            self.agrees(&CollectiveArgs::internal(
                OpType::AllToAll,
                &inputs,
                &spans(&mut offered),
            ))?;
        }
        let offered: Vec<_> = offered.into_iter().map(u64::from_le_bytes).collect();

        let garbled = |cause| Error::system("compare the ranks' calls, which differ", cause);
        let mut own = [0; 128];
        postcard::to_slice(&MismatchReport::new(call, &offered), &mut own).map_err(garbled)?;
        let records = self.gather_records(own, Fingerprint::INTERNAL)?.unwrap_or_default();
        let reports = records.iter().map(|record| postcard::from_bytes(record).map_err(garbled));
        let reports = reports.collect::<Result<Vec<MismatchReport>>>()?;
        Ok(explain_mismatch(self.monitor.site(), &reports, &|ranks| self.group.named(ranks)))
    }
}

fn spans<const N: usize>(records: &mut [[u8; N]]) -> Vec<SpanMut<'_>> {
    records.iter_mut().map(|record| Span::of_mut(record)).collect()
}

/// A lack of memory is an error here, not an abort.
fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes
        .try_reserve_exact(len)
        .map_err(|cause| Error::system(format!("allocate {len} bytes"), cause))?;
    bytes.resize(len, 0);
    Ok(bytes)
}
