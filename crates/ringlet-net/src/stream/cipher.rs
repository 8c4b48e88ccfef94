//! Cuts a stream into records, each one transport message of the Noise protocol. It owns no socket.
//!
//! A record is its length in two bytes, their complement, and that many bytes of ciphertext. The
//! complement only makes a damaged length an error at once, where it would be a wait for more.
//! Records are numbered by their nonces, so none can be dropped, repeated or moved unnoticed.
//!
//! On Zen 3, AES-GCM takes 35% of a large call's time, and the library's copy of each record 16%.

use std::io::{self, ErrorKind, IoSlice, Read, Write};

use snow::TransportState;

use super::buffer::{Buffer, CAPACITY};

const PREFIX: usize = 4;
const TAG: usize = 16;
/// The most plaintext in a record. It is copied and then encrypted, and stays in the nearest cache.
const RECORD: usize = 16 << 10;
/// The most that is read at once, so that it is still in cache when it is decrypted.
const READ: usize = 256 << 10;
/// Far below what AES-GCM can safely encrypt under one key.
const RECORDS_PER_KEY: u64 = 1 << 14;

/// Both directions of an encrypted stream.
pub struct Cipher {
    noise: TransportState,
    /// Records that are to be written, and how much plaintext they hold.
    sealed: Buffer,
    sealed_plaintext: usize,
    /// Ciphertext that has been read, and what the reader of the last record had no room for.
    received: Buffer,
    opened: Buffer,
}

impl Cipher {
    pub(super) fn new(noise: TransportState) -> Self {
        let (sealed, received, opened) = Default::default();
        Self { noise, sealed, sealed_plaintext: 0, received, opened }
    }

    /// Takes some of `parts`. They count as taken only once `sink` has all their records, so that
    /// nothing is left to flush. Until then the caller offers them again.
    pub fn write(&mut self, sink: &mut impl Write, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.sealed_plaintext == 0 {
            let records = parts.iter().flat_map(|part| part.chunks(RECORD));
            records.take(CAPACITY / (PREFIX + RECORD + TAG)).try_for_each(|it| self.seal(it))?;
        }
        while !self.sealed.contents().is_empty() {
            self.sealed.consume(sink.write(self.sealed.contents())?);
        }
        Ok(std::mem::take(&mut self.sealed_plaintext))
    }

    fn seal(&mut self, plaintext: &[u8]) -> io::Result<()> {
        self.sealed.fill(|room| {
            let (prefix, ciphertext) = room.split_at_mut(PREFIX);
            let len = self.noise.write_message(plaintext, ciphertext).map_err(io::Error::other)?;
            prefix.copy_from_slice([len as u16, !len as u16].map(u16::to_le_bytes).as_flattened());
            io::Result::Ok(PREFIX + len)
        })?;
        if self.noise.sending_nonce().is_multiple_of(RECORDS_PER_KEY) {
            self.noise.rekey_outgoing();
        }
        self.sealed_plaintext += plaintext.len();
        Ok(())
    }

    /// Like [`Read::read`], but it may overwrite more of `into` than it fills. Bytes that were
    /// altered are an error of the kind [`ErrorKind::InvalidData`].
    pub fn read(&mut self, source: &mut impl Read, into: &mut [u8]) -> io::Result<usize> {
        if self.opened.contents().is_empty() {
            let Some(len) = self.receive_record(source)? else { return Ok(0) };
            let ciphertext = &self.received.contents()[PREFIX..][..len];
            let mut open = |room: &mut [u8]| self.noise.read_message(ciphertext, room);
            // The library decrypts in place, and needs room for the tag.
            let has_room = into.len() >= len;
            let opened = if has_room { open(into) } else { self.opened.fill(open) };
            let opened = opened.map_err(|_| altered())?;
            if self.noise.receiving_nonce().is_multiple_of(RECORDS_PER_KEY) {
                self.noise.rekey_incoming();
            }
            self.received.consume(PREFIX + len);
            if has_room {
                return Ok(opened);
            }
        }
        self.opened.contents().read(into).inspect(|&len| self.opened.consume(len))
    }

    /// The length of the next record, once it is whole. `None` at the end of the stream.
    fn receive_record(&mut self, source: &mut impl Read) -> io::Result<Option<usize>> {
        loop {
            if let [a, b, c, d, ref rest @ ..] = *self.received.contents() {
                let len = usize::from(u16::from_le_bytes([a, b]));
                if [c, d] != [!a, !b] || !(TAG + 1..=TAG + RECORD).contains(&len) {
                    return Err(altered());
                } else if len <= rest.len() {
                    return Ok(Some(len));
                }
            }
            self.received.compact();
            if self.received.fill(|room| source.read(&mut room[..READ]))? == 0 {
                return Ok(None);
            }
        }
    }

    pub(super) fn has_unread(&self) -> bool {
        !self.opened.contents().is_empty() || !self.received.contents().is_empty()
    }
}

fn altered() -> io::Error {
    let what = "bytes were altered on their way, as the check under RINGLET_SECRET has shown";
    io::Error::new(ErrorKind::InvalidData, what)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::handshake::tests::ciphers;

    fn seal(cipher: &mut Cipher, mut plaintext: &[u8]) -> Vec<u8> {
        let mut wire = Vec::new();
        while !plaintext.is_empty() {
            plaintext = &plaintext[cipher.write(&mut wire, &[IoSlice::new(plaintext)]).unwrap()..];
        }
        wire
    }

    /// What was read, `step` bytes at a time, and the error that ended it if any.
    fn open(cipher: &mut Cipher, mut wire: &[u8], step: usize) -> (Vec<u8>, Option<ErrorKind>) {
        let (mut plaintext, mut into) = (Vec::new(), vec![0; step]);
        loop {
            match cipher.read(&mut wire, &mut into) {
                Ok(0) => return (plaintext, None),
                Ok(len) => plaintext.extend(&into[..len]),
                Err(error) => return (plaintext, Some(error.kind())),
            }
        }
    }

    #[test]
    fn any_length_is_read_back_in_any_steps_and_does_not_show() {
        let [mut sender, mut receiver] = ciphers();
        for len in [1, 100, RECORD, RECORD + 1, 3 * CAPACITY + 5] {
            for step in [7, RECORD, RECORD + TAG, 2 * CAPACITY] {
                let plaintext = Vec::from_iter(b"weights ".iter().copied().cycle().take(len));
                let wire = seal(&mut sender, &plaintext);
                assert!(!wire.windows(8).any(|window| window == b"weights "));
                assert!(open(&mut receiver, &wire, step) == (plaintext, None));
                assert!(!receiver.has_unread());
            }
        }
    }

    #[test]
    fn both_ends_change_keys_at_the_same_record() {
        let [mut sender, mut receiver] = ciphers();
        let count = 2 * RECORDS_PER_KEY as usize + 1;
        let wire = Vec::from_iter((0..count).flat_map(|_| seal(&mut sender, b"x")));
        assert_eq!(open(&mut receiver, &wire, 64), (vec![b'x'; count], None));
    }

    #[test]
    fn a_changed_dropped_repeated_or_reflected_record_is_an_error() {
        const WHOLE: usize = PREFIX + 3 + TAG;
        let read_after = |change: &dyn Fn(&mut Vec<u8>)| {
            let [mut sender, mut receiver] = ciphers();
            let mut wire = [b"one", b"two", b"end"].map(|word| seal(&mut sender, word)).concat();
            assert_eq!(open(&mut sender, &wire, 64), (vec![], Some(ErrorKind::InvalidData)));
            change(&mut wire);
            open(&mut receiver, &wire, 64)
        };
        let only_the_first = (b"one".to_vec(), Some(ErrorKind::InvalidData));
        for at in WHOLE..2 * WHOLE {
            assert_eq!(read_after(&|wire| wire[at] ^= 4), only_the_first, "byte {at}");
        }
        assert_eq!(read_after(&|wire| drop(wire.drain(WHOLE..2 * WHOLE))), only_the_first);
        assert_eq!(read_after(&|wire| wire.copy_within(..WHOLE, WHOLE)), only_the_first);
    }
}
