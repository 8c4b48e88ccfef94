//! What the targets in `fuzz/` do with the node's parsers, which are private.

use super::handshake::{Handshake, Purpose};
use super::message::{self, Message, Parser};

/// Runs a handshake in which `data` is laid over the bytes in transit by exclusive or. It must
/// succeed at both ends exactly if that changes nothing. Then gives each end `data` itself.
pub fn handshake(data: &[u8]) {
    let Some((&longest, noise)) = data.split_first() else { return };
    let longest = usize::from(longest) + 1;
    let fresh = || {
        let dialler = Handshake::dial([7; 32], 3, [1; 16], 5, Purpose::Collectives(9));
        [dialler, Handshake::accept([7; 32], 5, [2; 16])]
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
fn feed(end: &mut Handshake, mut bytes: &[u8], longest: usize) -> bool {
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

/// Parses `data` as a control link's stream. The messages must not depend on how it is cut, and
/// each must survive being sent on and being printed.
pub fn control(data: &[u8]) {
    let Some((&longest, stream)) = data.split_first() else { return };
    let whole = frames(stream, usize::MAX);
    assert_eq!(frames(stream, usize::from(longest) + 1), whole);
    assert_eq!(frames(&whole, usize::MAX), whole);
}

/// The messages in `stream` up to the first bad one, encoded again.
fn frames(stream: &[u8], longest: usize) -> Vec<u8> {
    let (mut parser, mut encoded) = (Parser::default(), Vec::new());
    for piece in stream.chunks(longest) {
        parser.feed(piece);
        loop {
            let Ok(next) = parser.next() else { return encoded };
            let Some((group, message)) = next else { break };
            if let Message::Fault(fault) = &message {
                std::hint::black_box(fault.error.to_string());
            }
            encoded.extend(message::encode(group, &message).expect("a message that was parsed"));
        }
    }
    encoded
}
