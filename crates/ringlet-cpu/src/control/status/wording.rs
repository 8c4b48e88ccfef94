//! A verdict in words.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Picture;
use super::verdict::Edge;
use crate::control::protocol::Peer;
use crate::control::protocol::report::{Answer, Frame, GroupReport, Report, Stack, Wait};

const SHOWN_CULPRITS: usize = 3;
const SHOWN_FRAMES: usize = 4;
const SHOWN_WAITS: usize = 8;

impl Picture {
    pub(super) fn describe_culprits(&self, culprits: &[Peer], edges: &[&Edge<'_>]) -> Vec<String> {
        let (subject, is_alone) = match *culprits {
            [one] => (format!("{} holds", self.subject(one)), true),
            _ => (format!("{} hold", self.named(culprits).numbers()), false),
        };
        let mut lines = vec![format!("{subject} up {}", held_up(edges))];
        for &culprit in culprits.iter().take(SHOWN_CULPRITS) {
            let direct = edges.iter().find(|edge| edge.targets.contains(&culprit));
            lines.extend(self.describe_rank(culprit, is_alone, direct.map(|edge| edge.wait)));
        }
        // The links of a chain: those who wait and are waited for.
        let awaited = BTreeSet::from_iter(
            edges.iter().flat_map(|edge| edge.targets.iter().take(SHOWN_WAITS)),
        );
        let links = edges.iter().filter(|edge| awaited.contains(&edge.waiter));
        lines.extend(links.take(SHOWN_WAITS).map(|edge| self.describe_wait(edge)));
        lines
    }

    fn describe_rank(&self, peer: Peer, is_alone: bool, awaited_in: Option<&Wait>) -> Vec<String> {
        let rank = format!("rank {}", self.rank(peer));
        let subject = if is_alone { rank.clone() } else { self.named(&[peer]).to_string() };
        let why = match self.answers.get(&peer) {
            Some(Answer::Report(report)) => {
                let mut lines = describe_activity(if is_alone { "it" } else { &rank }, report);
                let last = awaited_in.map(|wait| last_call(self.group_report(peer, wait.group)));
                let waits =
                    if report.waits.is_empty() { ", and is not waiting in any group" } else { "" };
                lines.extend(last.map(|last| format!("{subject} {last}{waits}")));
                return lines;
            }
            Some(Answer::Ended) => "is gone: its process has ended",
            Some(Answer::Stopped) => "does not answer: its process is stopped",
            Some(Answer::Silent) => "does not answer: its host is silent",
            Some(Answer::Unknown) | None => "could not be asked",
        };
        vec![format!("{subject} {why}")]
    }

    /// Whether it is a deadlock, and the lines.
    pub(super) fn describe_cycle(
        &self,
        culprits: &[Peer],
        cycle: &[&Edge<'_>],
        edges: &[&Edge<'_>],
    ) -> (bool, Vec<String>) {
        let ranks = self.named(culprits).numbers();
        let is_one_call = |wait: &Wait| {
            let is_same = |it: &Wait| (it.group, &it.site) == (wait.group, &wait.site);
            wait.site.seq.is_some() && cycle.iter().all(|edge| is_same(edge.wait))
        };
        let stuck = cycle.first().map(|edge| edge.wait).filter(|wait| is_one_call(wait));
        let mut lines = vec![match stuck {
            Some(wait) => {
                let part = if wait.is_cuda { "a GPU" } else { "the network" };
                format!("{ranks} have all made {}, but {part} does not finish it", call_in(wait))
            }
            None => {
                format!("deadlock: {ranks} wait for each other, which holds up {}", held_up(edges))
            }
        }];
        for edge in cycle.iter().take(SHOWN_WAITS) {
            let place = self.report(edge.waiter).and_then(|it| user_frames(&it.stack).first());
            let place = place.map(|frame| format!(", at {frame}")).unwrap_or_default();
            lines.push(self.describe_wait(edge) + &place);
        }
        if stuck.is_none() && cycle.iter().any(|edge| edge.wait.is_background) {
            lines.push(
                "one of these calls is asynchronous: unless it is awaited, its rank may yet go on"
                    .into(),
            );
        }
        (stuck.is_none(), lines)
    }

    fn describe_wait(&self, Edge { waiter, wait, targets }: &Edge<'_>) -> String {
        let (rank, awaited) = (self.rank(*waiter), self.named(targets));
        let (waited, site) = (seconds(wait.waited), &wait.site);
        let tag = self.tag_of(*waiter, wait).map(|tag| format!(" with tag {tag}"));
        format!(
            "rank {rank} has waited {waited} for {awaited} in {site}{}",
            tag.unwrap_or_default()
        )
    }

    /// A message's, unless it is the default or several messages could be meant.
    fn tag_of(&self, waiter: Peer, wait: &Wait) -> Option<i64> {
        let calls = self.group_report(waiter, wait.group)?.calls.iter();
        let pending = calls.filter(|it| it.ended.is_none() && it.op_type.name() == wait.site.call);
        let awaited = |peer| wait.awaited.iter().any(|it| it == peer);
        let mut tags = pending.filter(|it| it.peer.is_none_or(awaited)).map(|it| it.tag);
        tags.next().filter(|&first| first != 0 && tags.all(|tag| tag == first))
    }
}

/// As in `7 ranks: they have waited 41 s in all_reduce #812 of group "0"`.
fn held_up(edges: &[&Edge<'_>]) -> String {
    let mut calls = BTreeMap::<_, usize>::new();
    edges.iter().for_each(|edge| *calls.entry(call_in(edge.wait)).or_default() += 1);
    let waited = seconds(edges.iter().map(|edge| edge.wait.waited).max().unwrap_or_default());
    let (call, _) = calls.iter().max_by_key(|(_, count)| **count).unzip();
    let call =
        call.cloned().unwrap_or_default() + if calls.len() > 1 { ", among others" } else { "" };
    match BTreeSet::from_iter(edges.iter().map(|edge| edge.waiter)).len() {
        1 => format!("1 rank: it has waited {waited} in {call}"),
        count => format!("{count} ranks: they have waited {waited} in {call}"),
    }
}

fn call_in(Wait { site, .. }: &Wait) -> String {
    let number = site.seq.map(|seq| format!(" #{seq}")).unwrap_or_default();
    format!("{}{number} of group {:?}", site.call, site.group)
}

fn describe_activity(subject: &str, report: &Report) -> Vec<String> {
    let call = match report.pending().next() {
        Some((group, call)) => format!("has {} pending in group {:?}", call.op_type, group.name),
        None => "is in no call".into(),
    };
    let Stack::Frames(frames) = &report.stack else {
        let is_held = matches!(report.stack, Stack::GilHeld);
        let why = if is_held { ", and its GIL is held, so its stack cannot be read" } else { "" };
        return vec![format!("{subject} {call}{why}")];
    };
    let Some((own, callers)) = user_frames(&report.stack).split_first() else {
        return vec![format!("{subject} {call}")];
    };
    let inside = frames.first().filter(|_| frames.len() > callers.len() + 1);
    let callers = callers.iter().filter(|frame| !frame.is_library).take(SHOWN_FRAMES);
    [format!("{subject} {call}, and is running   {own}")]
        .into_iter()
        .chain(inside.map(|frame| format!("  inside {frame}")))
        .chain(callers.map(|frame| format!("  called from {frame}")))
        .collect()
}

/// From the innermost frame that is the user's own, if any is.
pub(super) fn user_frames(stack: &Stack) -> &[Frame] {
    let Stack::Frames(frames) = stack else { return &[] };
    &frames[frames.iter().position(|frame| !frame.is_library).unwrap_or(0)..]
}

fn last_call(group: Option<&GroupReport>) -> String {
    match group {
        None => "has not made this group, or has made it with another backend".into(),
        Some(GroupReport { entered: 0, .. }) => "has made no collective call in this group".into(),
        Some(&GroupReport { entered, finished, last_op_type, .. }) if entered == finished => {
            format!("last finished {last_op_type} #{entered}")
        }
        Some(GroupReport { entered, last_op_type, .. }) => {
            format!("is in {last_op_type} #{entered}")
        }
    }
}

pub(super) fn seconds(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds if seconds >= 10.0 => format!("{seconds:.0} s"),
        seconds if seconds >= 0.5 => format!("{seconds:.1} s"),
        seconds => format!("{:.0} ms", 1e3 * seconds),
    }
}
