//! What a target in `fuzz/` does with the control links' parser, which is private.

use super::protocol::{self, Message, Parser};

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
            encoded.extend(protocol::encode(group, &message).expect("a message that was parsed"));
        }
    }
    encoded
}
