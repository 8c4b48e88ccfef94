//! Runs one collective at a time over a group's transport, and says what went wrong if the ranks
//! disagree.

use ringlet_call::{
    Cache, Call, CallMetadata, CollectiveArgs, Collectives, Exit, Fingerprint, MismatchReport,
    OpType, Overlap, Span, SpanMut, explain_mismatch, stable_hash,
};
use ringlet_work::{Error, Result};

use super::{collect, scan, topology};
use crate::allocate::zeroed;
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
            op_type if op_type.is_unsized() => self.collect(call, work_state)?,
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
        agreed(match collective.op_type.is_scan() {
            true => scan::run(self.collectives, collective, self.group.rank_info, self.monitor),
            false => self.collectives.run(collective, self.monitor),
        })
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

    fn collect(&mut self, call: &mut Call, work_state: Option<&WorkState>) -> Result<bool> {
        agreed(collect::run(self.collectives, call, self.monitor).map(|collected| {
            work_state.inspect(|state| *state.collected.lock() = collected);
        }))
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
        let mut records = vec![own; size];
        let input = [Span::of(&own)];
        self.agrees(&CollectiveArgs::internal(OpType::AllGather, &input, &spans(&mut records)))?;
        let reports = records.iter().map(|record| postcard::from_bytes(record).map_err(garbled));
        let reports = reports.collect::<Result<Vec<MismatchReport>>>()?;
        Ok(explain_mismatch(self.monitor.site(), &reports, &|ranks| self.group.named(ranks)))
    }
}

fn spans<const N: usize>(records: &mut [[u8; N]]) -> Vec<SpanMut<'_>> {
    records.iter_mut().map(|record| Span::of_mut(record)).collect()
}

fn agreed(outcome: Result<(), Exit>) -> Result<bool> {
    match outcome {
        Err(Exit::Failed(error)) => Err(error),
        outcome => Ok(outcome.is_ok()),
    }
}
