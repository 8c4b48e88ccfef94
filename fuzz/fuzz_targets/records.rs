//! Lays arbitrary bytes over an encrypted stream by exclusive or, its handshake included, and cuts
//! its reads anywhere. What comes out must be the start of what went in, and all of it exactly if
//! nothing was changed.
#![no_main]

use std::io::{IoSlice, Read};

use libfuzzer_sys::fuzz_target;
use ringlet_net::{Cipher, StreamHandshake};
use ringlet_work::handshake::{Handshake, Secret};

/// Changes bytes in transit, once `skip` have passed.
struct Noise<'a> {
    skip: usize,
    flips: std::slice::Iter<'a, u8>,
    has_changed: bool,
}

impl Noise<'_> {
    fn pass(&mut self, mut bytes: Vec<u8>) -> Vec<u8> {
        let skipped = self.skip.min(bytes.len());
        self.skip -= skipped;
        for (byte, flip) in bytes[skipped..].iter_mut().zip(&mut self.flips) {
            *byte ^= flip;
            self.has_changed |= *flip != 0;
        }
        bytes
    }
}

/// Bytes, and the most that one read gives of them.
struct Trickle<'a>(&'a [u8], usize);

impl Read for Trickle<'_> {
    fn read(&mut self, into: &mut [u8]) -> std::io::Result<usize> {
        let len = into.len().min(self.1);
        self.0.read(&mut into[..len])
    }
}

fn shake_hands(noise: &mut Noise<'_>) -> Option<[Cipher; 2]> {
    let secret = Secret::new(b"key", b"listener");
    let mut ends = [
        StreamHandshake::new(Handshake::dial(&secret, 1, [1; 16], *b"why"), true, true),
        StreamHandshake::new(Handshake::accept(&secret, 1, [2; 16]), false, true),
    ];
    for from in [0, 1, 0, 1, 0, 1] {
        let message = noise.pass(ends[from].take_outgoing());
        ends[1 - from].feed(&message).ok()?;
    }
    Some(ends.map(|mut end| end.take_cipher().unwrap().unwrap()))
}

fuzz_target!(|data: &[u8]| {
    let Some((choices, flips)) = data.split_first_chunk::<8>() else { return };
    let [skip, first, second, cut, step] = [0, 2, 4, 6, 7].map(|at| match at {
        6.. => usize::from(choices[at]).pow(2) + 1,
        _ => usize::from(u16::from_le_bytes([choices[at], choices[at + 1]])),
    });
    let mut noise = Noise { skip, flips: flips.iter(), has_changed: false };
    let ends = shake_hands(&mut noise);
    assert_eq!(ends.is_none(), noise.has_changed);
    let Some([mut sender, mut receiver]) = ends else { return };

    let sent = Vec::from_iter((0..first + second).map(|index| (index % 251) as u8));
    let (parts, mut wire) = ([&sent[..first], &sent[first..]].map(IoSlice::new), Vec::new());
    assert_eq!(sender.write(&mut wire, &parts).unwrap(), sent.len());
    let wire = noise.pass(wire);
    let (mut source, mut into, mut received) = (Trickle(&wire, cut), vec![0; step], Vec::new());
    while let Ok(len @ 1..) = receiver.read(&mut source, &mut into) {
        received.extend_from_slice(&into[..len]);
    }
    assert!(sent.starts_with(&received));
    assert_eq!(received.len() < sent.len(), noise.has_changed);
});
