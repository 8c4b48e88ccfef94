#![no_main]

use ringlet_work::handshake::{Handshake, Secret};

libfuzzer_sys::fuzz_target!(|data: &[u8]| handshake(data));

/// Runs a handshake in which `data` is laid over the bytes in transit by exclusive or. It must
/// succeed at both ends exactly if that changes nothing. Then gives each end `data` itself.
fn handshake(data: &[u8]) {
    let Some((&longest, noise)) = data.split_first() else { return };
    let longest = usize::from(longest) + 1;
    let fresh = || {
        let secret = Secret::new(b"key", b"listener");
        [Handshake::dial(&secret, 1, [1; 16], *b"why"), Handshake::accept(&secret, 1, [2; 16])]
    };
    let (mut ends, mut flips, mut changed) = (fresh(), noise.iter(), false);
    for from in [0, 1, 0, 1] {
        let mut bytes = ends[from].take_outgoing();
        for (byte, flip) in bytes.iter_mut().zip(&mut flips) {
            *byte ^= flip;
            changed |= *flip != 0;
        }
        if !feed(&mut ends[1 - from], &bytes, longest) {
            break;
        }
    }
    assert_eq!(ends.iter().all(|end| end.established().is_some()), !changed);

    for mut end in fresh() {
        feed(&mut end, noise, longest);
        assert_eq!(end.established(), None, "a stranger got in");
    }
}

/// Whether `end` took `bytes` without a refusal.
fn feed(end: &mut Handshake<3>, mut bytes: &[u8], longest: usize) -> bool {
    while let Some(piece) = bytes.split_off(..end.wanted().min(longest).min(bytes.len())) {
        if piece.is_empty() {
            break;
        }
        if end.feed(piece).is_err() {
            return false;
        }
    }
    true
}
