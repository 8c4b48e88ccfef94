//! A survey as `ringlet status` is given it. `docs/api.md` describes the fields.

use std::collections::BTreeSet;

use ringlet_work::{Process, Rank};
use serde_json::{Value, json};

use super::wording::user_frames;
use super::{LONG_WAIT, Picture};
use crate::control::protocol::Peer;
use crate::control::protocol::report::{Answer, CallReport, GroupReport, Report, Stack, Wait};

const SHOWN_STRAGGLERS: usize = 4;

impl Picture {
    /// With `has_calls`, each rank has the calls of its report.
    pub(crate) fn to_json(&self, has_calls: bool) -> Value {
        let findings = self.findings(LONG_WAIT, None);
        let stragglers = if findings.is_empty() { self.stragglers() } else { Vec::new() };
        let culprits = findings.iter().flat_map(|finding| &finding.culprits);
        let mut verdict = Vec::from_iter(findings.iter().map(|finding| finding.lines.clone()));
        let slow = stragglers.iter().take(SHOWN_STRAGGLERS);
        verdict.extend(slow.map(|straggler| vec![self.describe_straggler(straggler)]));
        let mut ranks = Vec::from_iter(self.names.iter());
        ranks.sort_by_key(|(_, (rank, _))| *rank);
        let row = |(&peer, (rank, process)): (&Peer, &(Rank, Process))| {
            let mut row = self.row(peer, *rank, process);
            let straggler = stragglers.iter().find(|straggler| straggler.peer == peer);
            row["straggles"] = json!(
                straggler
                    .map(|it| { json!({"seconds": it.late_by.as_secs_f64(), "share": it.share}) })
            );
            if has_calls {
                row["calls"] =
                    self.report(peer).map(|it| self.calls(it)).unwrap_or_default().into();
            }
            row
        };
        json!({
            "verdict": verdict,
            "culprits": BTreeSet::from_iter(culprits.map(|&peer| self.rank(peer))),
            "deadlock": findings.iter().any(|finding| finding.is_deadlock),
            "stragglers": Vec::from_iter(stragglers.iter().map(|it| self.rank(it.peer))),
            "error": self.reports().find_map(|(_, report)| report.fault.as_ref()),
            "time": self.reports().map(|(_, report)| report.time).max(),
            "ranks": Vec::from_iter(ranks.into_iter().map(row)),
        })
    }

    fn row(&self, peer: Peer, rank: Rank, Process { host, pid }: &Process) -> Value {
        let report = self.report(peer);
        let wait = report.and_then(|report| report.waits.iter().max_by_key(|wait| wait.waited));
        let state = match self.answers.get(&peer) {
            Some(Answer::Report(_)) if wait.is_some() => "waiting",
            Some(Answer::Report(report)) if matches!(report.stack, Stack::GilHeld) => {
                "holds the GIL"
            }
            Some(Answer::Report(_)) => "running",
            Some(Answer::Ended) => "ended",
            Some(Answer::Stopped) => "stopped",
            Some(Answer::Silent) => "silent",
            Some(Answer::Unknown) | None => "unknown",
        };
        let frames = report.and_then(|report| match &report.stack {
            Stack::Frames(frames) => Some(frames.iter().rev().map(
                |frame| json!({"file": frame.file, "line": frame.line, "function": frame.function}),
            )),
            _ => None,
        });
        json!({
            "rank": rank,
            "host": host,
            "pid": pid,
            "state": state,
            "call": report.and_then(|report| self.current_call(report, wait)),
            "at": report.and_then(|it| user_frames(&it.stack).first().map(ToString::to_string)),
            "stack": frames.map(Vec::from_iter),
        })
    }

    /// The one that has waited longest, or else the oldest that has not ended.
    fn current_call(&self, report: &Report, wait: Option<&Wait>) -> Option<Value> {
        let (group, name, seq, seconds) = match wait {
            Some(Wait { site, waited, .. }) => {
                (&site.group, &*site.call, site.seq, waited.as_secs_f64())
            }
            None => {
                let (group, call) = report.pending().min_by_key(|(_, call)| call.began)?;
                let nanos = report.time.saturating_sub(call.began).max(0);
                (&group.name, call.op_type.name(), call.seq, nanos as f64 / 1e9)
            }
        };
        let is_it = |(of, call): &(&GroupReport, &CallReport)| {
            (&of.name, call.op_type.name(), call.seq) == (group, name, seq)
        };
        let call = report.pending().find(is_it).map(|(_, call)| call);
        let peer = call.filter(|call| call.seq.is_none()).and_then(|call| call.peer);
        Some(json!({
            "name": name,
            "seq": seq,
            "group": group,
            "device": device(call.is_some_and(|call| call.is_cuda)),
            "peer": peer.map(|peer| self.rank(peer)),
            "seconds": seconds,
        }))
    }

    fn calls(&self, report: &Report) -> Vec<Value> {
        let call = |(group, call): (&GroupReport, &CallReport)| {
            json!({
                "name": call.op_type.name(),
                "seq": call.seq,
                "group": group.name,
                "group_id": format!("{:x}", group.id),
                "device": device(call.is_cuda),
                "peer": call.peer.map(|peer| self.rank(peer)),
                "tag": call.tag,
                "dtype": call.dtype.to_string(),
                "bytes": call.sizes.0.max(call.sizes.1),
                "began": call.began,
                "ended": call.ended,
                "failed": call.has_failed,
            })
        };
        report.calls().map(call).collect()
    }
}

fn device(is_cuda: bool) -> &'static str {
    if is_cuda { "cuda" } else { "cpu" }
}
