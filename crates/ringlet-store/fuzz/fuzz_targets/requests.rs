//! Feeds arbitrary bytes to the request parser, and then to a server with several clients.
//!
//! In `crates/ringlet-store/fuzz`:
//!
//! ```sh
//! COV=-Cllvm-args=-sanitizer-coverage
//! RUSTFLAGS="-Cpasses=sancov-module $COV-level=4 $COV-inline-8bit-counters $COV-pc-table \
//!   $COV-trace-compares" cargo run --release --target x86_64-unknown-linux-gnu -- \
//!   -max_total_time=120 -max_len=1024 -malloc_limit_mb=32
//! ```

#![no_main]

use ringlet_store::machine::Machine;
use ringlet_store::protocol::{Decoded, Decoder, Frame, HELLO_KEY, MAGIC, Malformed, Request};
use ringlet_work::handshake::Secret;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, stream)) = input.split_first() else { return };
    let whole = decode(stream, usize::MAX);
    assert_eq!(whole, decode(stream, 1 + usize::from(choice % 16)), "the split matters");
    let (requests, _) = whole;
    assert!(stream.starts_with(&encode(&requests)), "the requests are not what was sent");
    serve(&requests, choice);
});

fn decode(stream: &[u8], piece_len: usize) -> (Vec<Request>, Option<Malformed>) {
    let (mut decoder, mut requests) = (Decoder::default(), Vec::new());
    for mut piece in stream.chunks(piece_len) {
        while !piece.is_empty() {
            match decoder.decode(&mut piece, usize::MAX) {
                Ok(Some(Decoded::Whole(request))) => requests.push(request),
                Ok(Some(Decoded::Dropped(..))) => panic!("a request with room was dropped"),
                Ok(None) => assert!(decoder.held() <= stream.len()),
                Err(error) => return (requests, Some(error)),
            }
        }
    }
    (requests, None)
}

fn encode(requests: &[Request]) -> Vec<u8> {
    Frame::of(requests).pieces().collect::<Vec<_>>().concat()
}

/// Deals the requests to two clients of each dialect and a stranger, in a store that soon fills.
fn serve(requests: &[Request], choice: u8) {
    let token = (choice >= 0xF0).then(|| Secret::new(b"secret", b"store"));
    let mut machine = Machine::new(1024, token, &[0; 32]);
    let opening = [Request::Validate(MAGIC), Request::Get(HELLO_KEY.into())];
    let open = |machine: &mut Machine, steps: usize| {
        let client = machine.open();
        machine.receive(client, &mut &encode(&opening[..steps])[..]).expect("a good opening");
        (client, steps)
    };
    let mut clients = [2, 1, 2, 1, 0].map(|steps| open(&mut machine, steps));
    for (index, request) in requests.iter().enumerate() {
        let slot = &mut clients[index * usize::from(choice) / 8 % 5];
        let (client, steps) = *slot;
        if machine.receive(client, &mut &encode(std::slice::from_ref(request))[..]).is_err() {
            machine.close(client);
            *slot = open(&mut machine, steps);
        }
        let send_queue = machine.send_queue(client);
        assert_eq!(send_queue.pieces().map(<[u8]>::len).sum::<usize>(), send_queue.len());
        send_queue.advance(send_queue.len() / 2);
    }
}
