//! Carries a survey over sockets: asks along the tree, and answers for this rank's part of it.
//!
//! It runs on the asker's thread, or on one for each question, so the node's own is never held up.
//! It does not use the control links, since a link to a silent host would condemn that host.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringlet_sys::event::{Interest, poll};
use ringlet_work::{Result, TICK, unix_nanos};

use super::Node;
use super::connection::Connection;
use crate::control::protocol::report::{Answer, Finding, PeerSet, Question, SurveyMessage};
use crate::control::protocol::{Peer, Purpose};
use crate::control::status::{BUDGET, FanOut, GREETING_TIME, Picture};

const FINDINGS_TIME: Duration = Duration::from_secs(4);
const POLL_TIME: Duration = Duration::from_millis(10);
const TIME_QUESTIONS: usize = 5;
pub(super) const WITH_STACK: Question = Question { stack: true, ended_calls: 0 };

/// Asked once a tick. Its error ends the survey.
pub(crate) type Check<'a> = &'a dyn Fn() -> Result<()>;

#[derive(Default)]
pub(super) struct Surveys {
    /// A stopped peer accepts no connection, and too many would fill its backlog for the job's own.
    pub(super) unanswered: Mutex<BTreeMap<Peer, Connection>>,
    /// Each thread that answers a question holds it.
    threads: Arc<()>,
    pub(super) findings: Mutex<Option<(Instant, Vec<Finding>)>>,
}

/// A connection to a peer that is being asked.
struct Call {
    connection: Connection,
    is_connected: bool,
    has_greeted: bool,
    /// Whether it is left from an earlier survey, so that its end says nothing.
    is_old: bool,
}

enum Event {
    Connected,
    Greeted,
    Message(SurveyMessage),
}

impl Call {
    fn open(node: &Node, peer: Peer) -> io::Result<Self> {
        let old = node.surveys.unanswered.lock().remove(&peer);
        let is_old = old.is_some();
        let connection = old.map_or_else(|| Connection::dial(node, (peer, Purpose::Survey)), Ok)?;
        Ok(Self { connection, is_connected: false, has_greeted: false, is_old })
    }

    fn interest(&self) -> Interest {
        if self.is_connected { Interest::Read } else { Interest::Write }
    }

    fn next(&mut self, node: &Node) -> io::Result<Option<Event>> {
        let connection = &self.connection;
        if !self.is_connected {
            self.is_connected =
                poll([(connection.stream.as_fd(), Interest::Write)], Duration::ZERO)?;
            self.is_connected
                .then(|| connection.check_connected(node).map(|()| Event::Connected))
                .transpose()
        } else if !self.has_greeted {
            self.has_greeted = self.connection.shake_hands(node)?.is_some();
            Ok(self.has_greeted.then_some(Event::Greeted))
        } else {
            Ok(self.connection.receive_survey()?.map(Event::Message))
        }
    }

    fn put_aside(self, node: &Node, peer: Peer) {
        if self.is_connected && !self.has_greeted && node.state.lock().thread.is_some() {
            node.surveys.unanswered.lock().insert(peer, self.connection);
        }
    }
}

fn answer_of(error: &io::Error) -> Answer {
    match error.kind() {
        // The second is a failed handshake: another process has its port.
        ErrorKind::ConnectionRefused | ErrorKind::Other => Answer::Ended,
        ErrorKind::WouldBlock => Answer::Stopped,
        ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
            Answer::Silent
        }
        _ => Answer::Unknown,
    }
}

impl Node {
    /// Asks every member of this rank's groups, or `only` some.
    pub(super) fn survey(
        &self,
        question: Question,
        only: Option<&PeerSet>,
        check: Check<'_>,
    ) -> Result<Picture> {
        let names = self.names();
        let is_asked =
            |&peer: &Peer| peer != self.me && only.is_none_or(|only| only.contains(peer));
        let others = Vec::from_iter(names.keys().copied().filter(is_asked));
        let answers = self.gather(question, others, BUDGET, 0, check)?;
        Ok(Picture { names, answers: answers.into_iter().collect() })
    }

    /// This rank's report, and those of `others`.
    fn gather(
        &self,
        question: Question,
        others: Vec<Peer>,
        budget: Duration,
        offset: i64,
        check: Check<'_>,
    ) -> Result<Vec<(Peer, Answer)>> {
        let mut drafts = vec![(self.me, Some(self.draft_report(question, offset)))];
        let mut answers = match self.thread_nodes.get() {
            None => {
                self.ask(question, FanOut::new(others, budget, Instant::now()), offset, check)?
            }
            Some(nodes) => {
                let draft =
                    |peer: Peer| Some(nodes[peer].upgrade()?.draft_report(question, offset));
                drafts.extend(others.into_iter().map(|peer| (peer, draft(peer))));
                Vec::new()
            }
        };
        for (peer, draft) in drafts {
            answers
                .push((peer, draft.map_or(Answer::Ended, |it| Answer::Report(it.finish().into()))));
        }
        Ok(answers)
    }

    fn ask(
        &self,
        question: Question,
        mut fan_out: FanOut,
        offset: i64,
        check: Check<'_>,
    ) -> Result<Vec<(Peer, Answer)>> {
        let (mut calls, mut checked) = (BTreeMap::new(), Instant::now());
        let outcome = loop {
            while let Some(peer) = fan_out.dials.pop() {
                match Call::open(self, peer) {
                    Ok(call) => _ = calls.insert(peer, call),
                    Err(error) => fan_out.failed(peer, answer_of(&error), Instant::now()),
                }
            }
            let sources = calls.values().map(|it| (it.connection.stream.as_fd(), it.interest()));
            let _ = poll(sources, if calls.is_empty() { Duration::ZERO } else { POLL_TIME });
            calls.retain(|&peer, call| {
                self.advance(call, peer, question, offset, &mut fan_out).unwrap_or_else(|error| {
                    match call.is_old {
                        true => fan_out.dial_again(peer),
                        false => fan_out.failed(peer, answer_of(&error), Instant::now()),
                    }
                    false
                })
            });
            if let Some(answers) = fan_out.poll(Instant::now()) {
                break Ok(answers);
            }
            if checked.elapsed() >= TICK {
                checked = Instant::now();
                if let Err(error) = check() {
                    break Err(error);
                }
            }
        };
        calls.into_iter().for_each(|(peer, call)| call.put_aside(self, peer));
        outcome
    }

    /// Returns whether more is to come.
    fn advance(
        &self,
        call: &mut Call,
        peer: Peer,
        question: Question,
        offset: i64,
        fan_out: &mut FanOut,
    ) -> io::Result<bool> {
        while let Some(event) = call.next(self)? {
            let reply = match event {
                Event::Connected => {
                    fan_out.connected(peer);
                    continue;
                }
                Event::Greeted => {
                    let (others, budget) = fan_out.greeted(peer, Instant::now());
                    let others = others.into_iter().collect();
                    SurveyMessage::Ask { question, others, budget, offset }
                }
                Event::Message(SurveyMessage::AskTime) => {
                    SurveyMessage::Time(unix_nanos().saturating_add(offset))
                }
                Event::Message(SurveyMessage::Answers(answers)) => {
                    fan_out.answered(peer, answers);
                    return Ok(false);
                }
                Event::Message(_) => return Err(ErrorKind::InvalidData.into()),
            };
            call.connection.send_survey(reply, TICK)?;
        }
        Ok(true)
    }

    /// Serves a peer's one question.
    pub(super) fn answer(&self, peer: Peer, mut connection: Connection) -> io::Result<()> {
        let reply = match connection.await_survey(BUDGET)? {
            SurveyMessage::Ask { question, others, budget, mut offset } => {
                let began = Instant::now();
                if question.ended_calls > 0 && !self.directory.entries[peer].is_local() {
                    offset = measure_offset(&mut connection)?;
                }
                let is_peer = |&it: &Peer| it < self.directory.entries.len() && it != self.me;
                let (others, budget) = (
                    others.iter().filter(is_peer).collect(),
                    budget.saturating_sub(began.elapsed()),
                );
                let answers = self.gather(question, others, budget, offset, &|| Ok(()));
                SurveyMessage::Answers(answers.unwrap_or_default())
            }
            SurveyMessage::AskFindings => {
                SurveyMessage::Findings(self.shared_findings(&|| Ok(())).unwrap_or_default())
            }
            _ => return Err(ErrorKind::InvalidData.into()),
        };
        connection.send_survey(reply, BUDGET)
    }

    pub(super) fn ask_for_findings(
        &self,
        peer: Peer,
        check: Check<'_>,
    ) -> io::Result<Vec<Finding>> {
        let (mut call, began) = (Call::open(self, peer)?, Instant::now());
        while began.elapsed() < if call.has_greeted { FINDINGS_TIME } else { GREETING_TIME } {
            match call.next(self)? {
                Some(Event::Greeted) => {
                    call.connection.send_survey(SurveyMessage::AskFindings, TICK)?
                }
                Some(Event::Message(SurveyMessage::Findings(findings))) => return Ok(findings),
                Some(_) => {}
                None => {
                    poll([(call.connection.stream.as_fd(), call.interest())], TICK)?;
                    check().map_err(io::Error::other)?;
                }
            }
        }
        call.put_aside(self, peer);
        Err(ErrorKind::TimedOut.into())
    }

    /// Runs `job` on a thread of its own, unless many are running already.
    pub(super) fn on_survey_thread(self: &Arc<Self>, job: impl FnOnce(&Self) + Send + 'static) {
        const MOST: usize = 128;
        let (node, running) = (self.clone(), self.surveys.threads.clone());
        if Arc::strong_count(&running) <= MOST {
            let thread = std::thread::Builder::new().name("ringlet-survey".into());
            let _ = thread.spawn(move || {
                job(&node);
                drop(running);
            });
        }
    }
}

/// What to add to this host's time, by the quickest of a few round trips.
fn measure_offset(connection: &mut Connection) -> io::Result<i64> {
    let mut best = (i64::MAX, 0);
    for _ in 0..TIME_QUESTIONS {
        let before = unix_nanos();
        connection.send_survey(SurveyMessage::AskTime, TICK)?;
        let SurveyMessage::Time(theirs) = connection.await_survey(BUDGET)? else { break };
        let round_trip = unix_nanos() - before;
        best = best.min((round_trip, theirs.saturating_sub(before + round_trip / 2)));
    }
    Ok(best.1)
}
