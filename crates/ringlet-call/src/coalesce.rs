//! Several calls of one operation as one collective.

use ringlet_work::{Error, Result};
use smallvec::SmallVec;

use crate::side::Side;
use crate::{Call, CallMetadata, OpType, Overlap, stable_hash};

/// Joins the calls of one coalesced function, which share their operation, op and root, so that
/// all those of one element type become one collective.
///
/// The arrays of all_reduces in place may share memory. Each is reduced from the values that it
/// had before the call, and the results are stored in order.
pub fn coalesce(calls: Vec<Call>) -> Result<Vec<Call>> {
    if calls.len() == 1 {
        return Ok(calls);
    }
    let mut joined = join_by_type(&calls)?;
    for mut call in calls {
        for joined in joined.iter_mut().filter(|joined| joined.dtype == call.dtype) {
            joined.owners.append(&mut call.owners);
        }
    }
    Ok(joined)
}

/// The descriptions of what [`coalesce`] would make of `calls`.
pub fn coalesced_metadata(calls: &[Call]) -> Result<SmallVec<[CallMetadata; 1]>> {
    Ok(match calls {
        [call] => [call.metadata()].into(),
        _ => join_by_type(calls)?.iter().map(Call::metadata).collect(),
    })
}

/// The results own no memory, and must not leave this file so.
fn join_by_type(calls: &[Call]) -> Result<Vec<Call>> {
    // Each collective signs the whole list, so that lists which differ never match in part.
    let grouping = stable_hash(calls.iter().map(Call::signature).collect::<Vec<_>>());
    let mut by_type: Vec<Vec<&Call>> = Vec::new();
    for call in calls {
        match by_type.iter_mut().find(|like| like[0].dtype == call.dtype) {
            Some(like) => like.push(call),
            None => by_type.push(vec![call]),
        }
    }
    by_type.iter().map(|like| join(like, grouping)).collect()
}

fn join(calls: &[&Call], grouping: u64) -> Result<Call> {
    let first = calls[0];
    let refuse =
        |complaint: &str| Error::Value(format!("coalesced {}: {complaint}", first.op_type));
    let identity = |call: &Call| (call.op_type, call.op(), call.peer, call.device, call.rank_info);
    if calls.iter().any(|call| identity(call) != identity(first)) {
        return Err(refuse("the calls differ in device, operation or op; make them apart"));
    }
    if calls.iter().any(|call| !call.allocated.is_empty()) {
        return Err(Error::bug());
    }
    let mut joined = Call {
        input: Side::join(calls.iter().map(|call| &call.input)),
        output: Side::join(calls.iter().map(|call| &call.output)),
        grouping,
        factor: first.factor.clone(),
        owners: SmallVec::new(),
        allocated: Vec::new(),
        ..*first
    };
    if let Err(complaint) = joined.check_overlap() {
        let in_place = joined.input.whole().is_same(&joined.output.whole());
        if first.op_type != OpType::AllReduce || !in_place {
            return Err(refuse(&format!("the output {complaint}")));
        }
        joined.overlap = Overlap::Output;
    }
    Ok(joined)
}
