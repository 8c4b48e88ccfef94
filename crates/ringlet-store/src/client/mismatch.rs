//! Finds out whether a server hung up because only one end has TLS.
//!
//! torch's server may do so without a word, as does a proxy whose server has yet to start. Only
//! the second is worth waiting for. So the client opens once the other way, with nothing secret,
//! and looks at the first byte that comes back. That connection is never used for more.

use std::net::SocketAddr;

use super::deadline::CallDeadline;
use super::link::Link;
use crate::error::{Error, Result};
use crate::protocol::{Frame, MAGIC, Request};
use crate::tls::{self, ALERT_RECORD, HANDSHAKE_RECORD, TlsFailure};

const ECHO: u8 = b'?';

/// Fails if the server answers in the way that this client does not speak.
pub(super) fn rule_out(server: SocketAddr, has_tls: bool, deadline: CallDeadline) -> Result<()> {
    match (has_tls, first_byte(server, !has_tls, deadline)) {
        (true, Ok(ECHO)) => Err(Error::Tls(TlsFailure::OffThere)),
        (false, Ok(HANDSHAKE_RECORD | ALERT_RECORD)) => Err(Error::Tls(TlsFailure::OffHere)),
        (_, Err(Error::Interrupted)) => Err(Error::Interrupted),
        _ => Ok(()),
    }
}

fn first_byte(server: SocketAddr, as_tls: bool, deadline: CallDeadline) -> Result<u8> {
    let mut link = Link::connect(server, None, deadline.server, deadline)?;
    if as_tls {
        link.write(Frame::default().raw(&tls::client_hello(server.ip())?))?;
    } else {
        link.send(&[Request::Validate(MAGIC), Request::Ping(ECHO.into())])?;
    }
    link.array().map(|[byte]| byte)
}
