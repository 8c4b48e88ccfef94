//! Reaching a server: resolving its name, retrying, and the handshake.

use std::io::{self, ErrorKind::ConnectionRefused};
use std::net::SocketAddr;
use std::time::Duration;

use ringlet_sys::host;
use ringlet_work::handshake::{Handshake, Refusal, Secret};
use ringlet_work::{Backoff, Deadline};

use super::deadline::CallDeadline;
use super::link::Link;
use super::mismatch;
use crate::error::{Error, Result};
use crate::protocol::{Dialect, Frame, Greeting, HELLO_KEY, Instance, MAGIC, Request, VERSION};
use crate::tls::Tls;

const BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(5), growth: 1.0, longest: Duration::from_millis(500) };
/// After this long an address that drops packets gives way to the next, or to a new attempt.
const CONNECT_TIME: Duration = Duration::from_secs(4);
const NO_GREETING: Error = Error::Malformed("an unknown greeting");

/// What a client shows to be let in.
#[derive(Clone, Debug)]
pub struct Credentials {
    /// For a server that asks for one.
    pub token: Option<Secret>,
    /// If set, the client talks to no server without it.
    pub tls: Option<Tls>,
}

/// A server that has been reached once, and can be reached again.
#[derive(Clone, Debug)]
pub(super) struct Remote {
    address: SocketAddr,
    /// torch's server has none.
    instance: Option<Instance>,
    credentials: Credentials,
}

impl Remote {
    /// Tries until the deadline, since the server may not have started yet.
    pub fn find<'a>(
        host: &str,
        port: u16,
        credentials: Credentials,
        deadline: CallDeadline<'a>,
    ) -> Result<(Self, Link<'a>)> {
        let mut remote = Self::unknown(credentials);
        let (mut attempts, mut last) = (0, String::new());
        let found = deadline.retry(BACKOFF, || {
            // An attempt with no time left would only hide why the others failed.
            if attempts == 0 || !deadline.server.expired() {
                attempts += 1;
                match remote.try_each_address(host, port, deadline) {
                    Err(Error::Lost(error)) => last = error.to_string(),
                    Err(Error::Silent(_)) => last = "no answer".into(),
                    outcome => return outcome.map(Some),
                }
            }
            Ok(None)
        });
        let timeout = deadline.clients.allowed();
        Ok((remote, found?.ok_or(Error::Unreachable { timeout, attempts, last })?))
    }

    /// Tries once, for a server that has started already if it is there at all.
    pub fn find_once<'a>(
        host: &str,
        port: u16,
        credentials: Credentials,
        deadline: CallDeadline<'a>,
    ) -> Result<(Self, Link<'a>)> {
        let mut remote = Self::unknown(credentials);
        match remote.try_each_address(host, port, deadline) {
            Err(Error::Lost(error)) if error.kind() == ConnectionRefused => Err(Error::NoServer),
            link => Ok((remote, link?)),
        }
    }

    fn unknown(credentials: Credentials) -> Self {
        Self { address: SocketAddr::from(([0; 4], 0)), instance: None, credentials }
    }

    /// Another link to the same server. A refusal is final: a server that came back would have
    /// lost its contents.
    pub fn link<'a>(&self, deadline: CallDeadline<'a>) -> Result<Link<'a>> {
        let tls = self.credentials.tls.as_ref();
        let mut link = Link::connect(self.address, tls, deadline.server, deadline)?;
        let is_same = self.greet(&mut link)? == self.instance;
        is_same.then_some(link).ok_or(Error::Restarted)
    }

    pub fn dialect(&self) -> Dialect {
        if self.instance.is_some() { Dialect::Ringlet } else { Dialect::Torch }
    }

    fn try_each_address<'a>(
        &mut self,
        host: &str,
        port: u16,
        mut deadline: CallDeadline<'a>,
    ) -> Result<Link<'a>> {
        let addresses = resolve(host, port, &mut deadline)?;
        let tls = self.credentials.tls.as_ref();
        let mut last = io::Error::other("the name has no address").into();
        for (tried, &address) in addresses.iter().enumerate() {
            let share = deadline.server.remaining() / (addresses.len() - tried) as u32;
            match Link::connect(address, tls, Deadline::after(share.min(CONNECT_TIME)), deadline) {
                Ok(mut link) => {
                    let greeted = self.greet(&mut link);
                    if let Err(Error::Lost(_)) = greeted {
                        mismatch::rule_out(address, tls.is_some(), link.deadline)?;
                    }
                    (self.address, self.instance) = (address, greeted?);
                    return Ok(link);
                }
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                Err(failure) => last = failure,
            }
        }
        Err(last)
    }

    fn greet(&self, link: &mut Link) -> Result<Option<Instance>> {
        link.send(&[Request::Validate(MAGIC), Request::Get(HELLO_KEY.into())])?;
        let mut bytes = [0; Greeting::MAX_BYTES];
        let bytes = bytes.get_mut(..link.count()?).ok_or(NO_GREETING)?;
        if bytes.is_empty() {
            return Ok(None);
        }
        link.fill(bytes)?;
        link.connection.dialect = Dialect::Ringlet;
        let greeting = Greeting::parse(bytes).ok_or(NO_GREETING)?;
        if greeting.requires_token {
            let token = self.credentials.token.as_ref();
            shake_hands(link, token.ok_or(Error::Denied("requires a token"))?)?;
        }
        Ok(Some(greeting.instance))
    }
}

fn shake_hands(link: &mut Link, token: &Secret) -> Result<()> {
    let mut handshake = Handshake::dial(token, VERSION, ringlet_sys::random()?, []);
    while handshake.established().is_none() {
        link.write(Frame::default().raw(&handshake.take_outgoing()))?;
        // Byte by byte, since a server of another version says less and closes.
        handshake.feed(&link.array::<1>()?).map_err(|refusal| match refusal {
            Refusal::Unauthenticated => Error::Denied("rejected this client's token"),
            refusal => Error::Refused(format!("this client: {refusal}")),
        })?;
    }
    Ok(())
}

/// The system's resolver has no deadline and cannot be interrupted, so it gets its own thread.
fn resolve(host: &str, port: u16, deadline: &mut CallDeadline) -> Result<Vec<SocketAddr>> {
    if let Ok(address) = host::label(host, port).parse() {
        return Ok(vec![address]);
    }
    let host = host.to_owned();
    let resolve = move || host::resolve(&host, port);
    let found = deadline.waiter.offload(deadline.server, "ringlet-resolve", resolve);
    Ok(deadline.or_silent(found)??)
}
