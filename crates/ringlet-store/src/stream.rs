//! A connection's bytes, in the clear or through TLS. No call blocks.
//!
//! The handshake advances whenever the stream is read, and what is written before its end waits
//! for that. So it needs no wait of its own, at either end.

use std::io::{self, ErrorKind, IoSlice, Read, Write};

use ringlet_sys::socket::Socket;
use rustls::Connection;

#[derive(Debug)]
pub(crate) struct Stream {
    pub socket: Socket,
    tls: Option<Box<Connection>>,
}

impl Stream {
    pub fn new(socket: Socket, tls: Option<Connection>) -> Self {
        Self { socket, tls: tls.map(Box::new) }
    }

    pub fn is_plain(&self) -> bool {
        self.tls.is_none()
    }

    /// Whether records wait for room in the socket. `flush` sends them.
    pub fn has_unsent(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }
}

impl Read for Stream {
    /// As with a socket, a short read has taken all that there is, and a failure shows again.
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.socket.read(into) };
        let mut len = 0;
        loop {
            let processed = tls.process_new_packets();
            // The handshake's next step, or an alert. If the peer has gone, its own says why.
            let _ = send_records(tls, &self.socket);
            processed.map_err(io::Error::other)?;
            // This fails only when it has nothing, and the socket then tells why.
            len += tls.reader().read(&mut into[len..]).unwrap_or(0);
            if len == into.len() {
                return Ok(len);
            }
            match tls.read_tls(&mut &self.socket) {
                Ok(1..) => {}
                Err(error) if len == 0 => return Err(error),
                // Requests and replies carry their lengths, so the end needs no close_notify.
                _ => return Ok(len),
            }
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return (&self.socket).write_vectored(pieces) };
        send_records(tls, &self.socket)?;
        match tls.writer().write_vectored(pieces)? {
            0 => Err(ErrorKind::WriteZero.into()),
            len => Ok(len),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.tls.as_mut().map_or(Ok(()), |tls| send_records(tls, &self.socket))
    }
}

fn send_records(tls: &mut Connection, mut socket: &Socket) -> io::Result<()> {
    while tls.wants_write() {
        tls.write_tls(&mut socket)?;
    }
    Ok(())
}
