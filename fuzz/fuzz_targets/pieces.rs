//! Gives a connection arbitrary bytes on three streams. It must deliver what a plain reading of the
//! format does, however the reads are cut, and then end.
#![no_main]

use std::io::Write;
use std::sync::{Arc, LazyLock};

use libfuzzer_sys::fuzz_target;
use ringlet_call::Span;
use ringlet_net::piece::Piece;
use ringlet_net::{Connection, Extras, Stream, Striping};
use ringlet_sys::socket::{Address, Socket};

/// A stream that has `bytes` to read, and then ends.
fn stream_of(bytes: &[u8]) -> Stream {
    static ADDRESS: LazyLock<Address> =
        LazyLock::new(|| Address::Local(format!("ringlet-fuzz-{}", std::process::id())));
    static LISTENER: LazyLock<Socket> = LazyLock::new(|| Socket::listen(&ADDRESS).unwrap());
    LazyLock::force(&LISTENER);
    (&Socket::connect(&ADDRESS).unwrap()).write_all(bytes).unwrap();
    Stream::new(LISTENER.accept().unwrap().0)
}

fn expected(mut streams: [&[u8]; 3]) -> Vec<u8> {
    let (mut bytes, mut next) = (Vec::new(), 0);
    while let Some(stream) = streams.get_mut(next)
        && let Some(header) = stream.split_off(..Piece::SIZE)
    {
        let word = |at: usize| u32::from_le_bytes(header.as_chunks().0[at]) as usize;
        if word(0) != bytes.len() {
            break;
        }
        let Some(payload) = stream.split_off(..word(1)) else {
            bytes.extend(*stream);
            break;
        };
        bytes.extend(payload);
        next = word(2);
    }
    bytes
}

fuzz_target!(|data: &[u8]| {
    let Some((&[step, first, second], data)) = data.split_first_chunk() else { return };
    let Some((primary, rest)) = data.split_at_checked(first.into()) else { return };
    let Some((one, two)) = rest.split_at_checked(second.into()) else { return };
    let extras = Arc::<Extras>::default();
    for (id, bytes) in [(1, one), (2, two)] {
        extras.add_accepted(id, Arc::default(), || Ok(stream_of(bytes))).unwrap();
    }
    let striping = Striping { extras, dial: Box::new(|_, _| {}), routes: 1, count: None };
    let mut connection = Connection::open(stream_of(primary), striping);
    let (mut received, mut into) = (Vec::new(), vec![0; usize::from(step) + 1]);
    while let len @ 1.. = connection.receive(Span::of_mut(&mut into)) {
        received.extend_from_slice(&into[..len]);
    }
    assert!(connection.has_ended());
    assert_eq!(received, expected([primary, one, two]));
});
