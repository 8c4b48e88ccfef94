//! Reaching a server: resolving its name, retrying, and the handshake.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::deadline::{CallDeadline, WaitEnd};
use super::link::{Link, LinkError, Outcome};
use crate::error::{Error, Result};
use crate::protocol::{Dialect, Greeting, HELLO_KEY, Instance, MAGIC, Request, Status};
use crate::socket;
use crate::token::Token;

const FIRST_BACKOFF: Duration = Duration::from_millis(5);
const LONGEST_BACKOFF: Duration = Duration::from_millis(500);
/// After this long an address that drops packets gives way to the next, or to a new attempt.
const CONNECT_TIME: Duration = Duration::from_secs(4);

/// A server that has been reached once, and can be reached again.
#[derive(Clone, Debug)]
pub(super) struct Remote {
    /// `host:port` as the user gave it.
    pub label: String,
    address: SocketAddr,
    /// torch's server has none.
    instance: Option<Instance>,
    token: Option<Token>,
}

impl Remote {
    /// Tries until the deadline, since the server may not have started yet.
    pub fn find(
        host: &str,
        port: u16,
        token: Option<Token>,
        call_deadline: &mut CallDeadline,
    ) -> Result<(Self, Link)> {
        let address = SocketAddr::from(([0; 4], 0));
        let mut remote = Self { label: socket::label(host, port), address, instance: None, token };
        let (mut backoff, mut attempts) = (FIRST_BACKOFF, 0);
        loop {
            attempts += 1;
            let source = match remote.try_each_address(host, port, call_deadline) {
                Ok(link) => return Ok((remote, link)),
                Err(LinkError::Io(error)) => error,
                Err(LinkError::Stopped(WaitEnd::Expired)) => no_answer(),
                Err(fault) => return Err(remote.explain_handshake(fault, call_deadline)),
            };
            // Jitter keeps thousands of ranks from coming back at the same moment.
            match call_deadline.sleep(backoff.mul_f64(0.5 + fastrand::f64() / 2.0)) {
                Ok(()) => backoff = (backoff * 2).min(LONGEST_BACKOFF),
                Err(WaitEnd::Interrupted) => return Err(Error::Interrupted),
                Err(WaitEnd::Expired) => {
                    let (address, timeout) = (remote.label, call_deadline.timeout);
                    return Err(Error::Unreachable { address, timeout, attempts, source });
                }
            }
        }
    }

    /// Another link to the same server. A refusal is final: a server that came back would have
    /// lost its contents.
    pub fn link(&self, call_deadline: &mut CallDeadline) -> Result<Link> {
        let (link, instance) = Link::connect(self.address, call_deadline.answer_by, call_deadline)
            .and_then(|link| self.shake_hands(link, call_deadline))
            .map_err(|fault| self.explain_handshake(fault, call_deadline))?;
        if instance != self.instance {
            return Err(Error::Restarted { address: self.label.clone() });
        }
        Ok(link)
    }

    pub fn dialect(&self) -> Dialect {
        if self.instance.is_some() { Dialect::Ringlet } else { Dialect::Torch }
    }

    pub fn explain(&self, fault: LinkError, call_deadline: &CallDeadline) -> Error {
        let address = self.label.clone();
        match fault {
            LinkError::Stopped(WaitEnd::Interrupted) => Error::Interrupted,
            LinkError::Stopped(WaitEnd::Expired) => {
                Error::Silent { address, timeout: call_deadline.timeout }
            }
            LinkError::Io(source) => {
                Error::Lost { address, source, torch: self.dialect() == Dialect::Torch }
            }
            LinkError::Malformed(what) => Error::Malformed { address, what },
            LinkError::Refused(reason) => Error::Refused { address, reason },
        }
    }

    fn explain_handshake(&self, fault: LinkError, call_deadline: &CallDeadline) -> Error {
        match self.explain(fault, call_deadline) {
            Error::Refused { address, .. } => {
                Error::Denied { address, offered: self.token.is_some() }
            }
            error => error,
        }
    }

    fn try_each_address(
        &mut self,
        host: &str,
        port: u16,
        call_deadline: &mut CallDeadline,
    ) -> Outcome<Link> {
        let mut failure = io::Error::other("the name has no address");
        let addresses = resolve(host, port, call_deadline)?;
        for (tried, &address) in addresses.iter().enumerate() {
            let now = Instant::now();
            let left = call_deadline.answer_by.saturating_duration_since(now);
            let share = left / (addresses.len() - tried) as u32;
            match Link::connect(address, now + share.min(CONNECT_TIME), call_deadline) {
                Ok(link) => {
                    let (link, instance) = self.shake_hands(link, call_deadline)?;
                    (self.address, self.instance) = (address, instance);
                    return Ok(link);
                }
                Err(LinkError::Io(error)) => failure = error,
                Err(LinkError::Stopped(WaitEnd::Expired)) => failure = no_answer(),
                Err(fault) => return Err(fault),
            }
        }
        Err(failure.into())
    }

    fn shake_hands(
        &self,
        mut link: Link,
        call_deadline: &mut CallDeadline,
    ) -> Outcome<(Link, Option<Instance>)> {
        const NO_GREETING: LinkError = LinkError::Malformed("an unknown greeting");
        link.send(&[Request::Validate(MAGIC), Request::Get(HELLO_KEY.into())], call_deadline)?;
        let mut bytes = [0; Greeting::MAX_BYTES];
        let bytes = bytes.get_mut(..link.count(call_deadline)?).ok_or(NO_GREETING)?;
        if bytes.is_empty() {
            return Ok((link, None));
        }
        link.fill(bytes, call_deadline)?;
        link.dialect = Dialect::Ringlet;
        let greeting = Greeting::parse(bytes).ok_or(NO_GREETING)?;
        if let Some(challenge) = greeting.challenge {
            let token = self.token.as_ref().ok_or(LinkError::Refused(String::new()))?;
            link.send(&[Request::Prove(token.prove(&challenge))], call_deadline)?;
            link.expect(Status::Done, call_deadline)?;
        }
        Ok((link, Some(greeting.instance)))
    }
}

fn no_answer() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "no answer")
}

/// The system's resolver has no deadline and cannot be interrupted, so it gets its own thread.
fn resolve(host: &str, port: u16, call_deadline: &mut CallDeadline) -> Outcome<Vec<SocketAddr>> {
    if let Ok(ip) = socket::unbracketed(host).parse::<IpAddr>() {
        return Ok(vec![(ip, port).into()]);
    }
    let (sender, receiver) = mpsc::channel();
    let host = host.to_owned();
    let resolver = std::thread::Builder::new().name("ringlet-resolve".into());
    let thread = resolver.spawn(move || drop(sender.send(socket::resolve(&host, port))))?;
    loop {
        match receiver.recv_timeout(call_deadline.slice(call_deadline.answer_by)?) {
            Err(RecvTimeoutError::Timeout) => {}
            answer => {
                let _ = thread.join();
                return Ok(answer.map_err(io::Error::other)??);
            }
        }
    }
}
