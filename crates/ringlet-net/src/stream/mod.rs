//! One socket between two ranks, encrypted or not. Control links, surveys and
//! [`Connection`](crate::Connection)s all move their bytes through it.

mod buffer;
mod cipher;
mod handshake;

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ringlet_sys::socket::Socket;

pub use self::cipher::Cipher;
pub use self::handshake::StreamHandshake;

/// Lets a header and a short payload come in one read. Longer reads bypass the buffer.
const READ_AHEAD: usize = 4096;

/// It never blocks. After a write that has taken nothing, the next must offer the same bytes.
pub struct Stream {
    reader: BufReader<SharedSocket>,
    cipher: Option<Box<Cipher>>,
}

/// Shared, so that a thread can poll it while another moves bytes.
struct SharedSocket(Arc<Socket>);

impl Read for SharedSocket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(into)
    }
}

impl Stream {
    /// One in the clear.
    pub fn new(socket: Socket) -> Self {
        let reader = BufReader::with_capacity(READ_AHEAD, SharedSocket(socket.into()));
        Self { reader, cipher: None }
    }

    /// Encrypts from here on. Nothing may have been read but from the socket itself.
    pub fn encrypt(&mut self, cipher: Cipher) {
        self.cipher = Some(cipher.into());
    }

    /// What to poll, once a read or a write has moved nothing.
    pub fn socket(&self) -> &Arc<Socket> {
        &self.reader.get_ref().0
    }

    /// Whether the other end has closed, and all that it sent has been read.
    pub fn is_at_end(&self) -> bool {
        self.reader.buffer().is_empty()
            && self.cipher.as_ref().is_none_or(|cipher| !cipher.has_unread())
            && self.socket().is_at_end()
    }
}

impl Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match &mut self.cipher {
            Some(cipher) => cipher.read(self.reader.get_mut(), into),
            None => self.reader.read(into),
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut socket = &*self.reader.get_ref().0;
        match &mut self.cipher {
            Some(cipher) => cipher.write(&mut socket, parts),
            None => socket.write_vectored(parts),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket().as_fd()
    }
}
