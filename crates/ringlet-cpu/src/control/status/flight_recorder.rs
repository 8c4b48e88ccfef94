//! A rank's record of calls, as torch's flight recorder dumps its own and `fr_trace` reads it.

use std::collections::BTreeMap;

use ringlet_call::OpType;
use ringlet_work::Rank;
use serde_json::{Value, json};

use crate::control::protocol::report::CallReport;

/// How many calls of each kind a group keeps.
pub const RECORDED_CALLS: usize = 512;
/// `fr_trace` takes a collective that only some ranks still have for a mismatch. So all begin at
/// the same one, a multiple of this.
const ALIGNMENT: u64 = RECORDED_CALLS as u64 / 4;
/// It also takes entries with one number for a batch.
const FIRST_MESSAGE: usize = 1 << 40;

pub(crate) struct RecordedGroup {
    pub(crate) name: String,
    pub(crate) global_ranks: Vec<Rank>,
    pub(crate) rank: Rank,
    pub(crate) calls: Vec<CallReport>,
}

/// Of messages it has only those that have not succeeded: `fr_trace` cannot pair them.
pub(crate) fn flight_record(groups: &[RecordedGroup]) -> Value {
    let (mut configs, mut calls) = (BTreeMap::new(), Vec::new());
    for (group, is_cuda) in groups.iter().flat_map(|group| [(group, false), (group, true)]) {
        let own = || group.calls.iter().filter(move |call| call.is_cuda == is_cuda);
        // The two engines number their collectives apart.
        let name = format!("{}{}", group.name, if is_cuda { "-cuda" } else { "" });
        if !is_cuda || own().next().is_some() {
            let ranks = format!("{:?}", group.global_ranks);
            configs.insert(name.clone(), json!({"name": name, "desc": "ringlet", "ranks": ranks}));
        }
        let last = own().filter(|call| has_succeeded(call)).filter_map(|call| call.seq).max();
        let first = (last.unwrap_or(0) / ALIGNMENT).saturating_sub(2) * ALIGNMENT;
        let kept = own().filter(|call| call.seq.map_or(!has_succeeded(call), |seq| seq > first));
        calls.extend(kept.map(|call| (name.clone(), group, call)));
    }
    calls.sort_by_key(|(_, _, call)| call.began);
    let entries =
        calls.iter().enumerate().map(|(id, (name, group, call))| entry(id, name, group, call));
    json!({"version": "2.10", "pg_config": configs, "pg_status": {}, "entries": Vec::from_iter(entries)})
}

fn has_succeeded(call: &CallReport) -> bool {
    call.ended.is_some() && !call.has_failed
}

fn entry(id: usize, name: &str, group: &RecordedGroup, call: &CallReport) -> Value {
    let (me, peer) = (group.rank, call.peer.map_or("?".into(), |peer| peer.to_string()));
    let elements = |bytes: usize| bytes.checked_div(call.dtype.size()).unwrap_or(0);
    let (input, output) = (elements(call.sizes.0), elements(call.sizes.1));
    let (whole, size) = (input.max(output), group.global_ranks.len());
    // It knows only torch's calls. It expects parts of one size, and takes others for a mismatch.
    let (operation, input, output) = match call.op_type {
        send if send.is_send() => (format!("send {me}->{peer}"), whole, whole),
        receive if receive.is_message() => (format!("recv {me}<-{peer}"), whole, whole),
        it if it == OpType::Barrier || it.is_unsized() => ("all_reduce_barrier".into(), 0, 0),
        scan if scan.is_scan() => ("all_reduce".into(), whole, whole),
        OpType::AllGather => ("all_gather".into(), whole / size, whole / size * size),
        OpType::ReduceScatter => ("reduce_scatter".into(), whole / size * size, whole / size),
        pairwise if pairwise.is_pairwise() => (pairwise.name().into(), input, output),
        other => (other.name().into(), whole, whole),
    };
    let seq = call.seq.unwrap_or((FIRST_MESSAGE + id) as u64);
    let (is_done, dtypes) = (has_succeeded(call), [call.dtype.to_string()]);
    json!({
        "record_id": id,
        "pg_id": 0,
        "process_group": [name, "ringlet"],
        "collective_seq_id": seq,
        "p2p_seq_id": if call.seq.is_none() { seq } else { 0 },
        "op_id": seq,
        "is_p2p": call.seq.is_none(),
        // Before 2.16, `fr_trace` refuses a library that it does not know, and all know this one.
        "profiling_name": format!("nccl:{operation}"),
        "input_sizes": [[input]],
        "output_sizes": [[output]],
        "input_dtypes": dtypes,
        "output_dtypes": dtypes,
        "state": if is_done { "completed" } else { "scheduled" },
        "retired": is_done,
        "time_created_ns": call.began,
        "time_discovered_started_ns": call.began,
        "time_discovered_completed_ns": call.ended.filter(|_| is_done),
        "frames": [],
    })
}
