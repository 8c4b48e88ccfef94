//! The decoder, against the encoder and against hostile lengths.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use ringlet_store::protocol::{
    Decoded, Decoder, Frame, MAX_KEY_BYTES, MAX_KEYS, MAX_VALUE_BYTES, Malformed, Request,
};

fn request() -> impl Strategy<Value = Request> {
    let bytes = || vec(any::<u8>(), 0..12);
    let value = prop_oneof![9 => bytes(), 1 => Just(vec![7; 20_000])];
    (0..22usize, bytes(), value, vec(bytes(), 0..4), any::<i64>()).prop_map(|parts| {
        use Request::*;
        let (kind, key, value, keys, number) = parts;
        let (key, value, keys) = (|| key.clone(), || value.clone(), || keys.clone());
        let pairs = keys().into_iter().map(|key| (key, value())).collect();
        #[rustfmt::skip]
        let all = [
            Validate(number as u32), Set(key(), value()), CompareSet(key(), value(), key()),
            Get(key()), Add(key(), number), Check(keys()), Wait(keys()), NumKeys, Delete(key()),
            Append(key(), value()), MultiGet(keys()), MultiSet(pairs), Cancel, Ping(number as u32),
            Push(key(), value()), Pop(key()), QueueLen(key()), ListKeys, Barrier(key(), number),
            Requeue, Fetch(keys()), Take(key()),
        ];
        all[kind].clone()
    })
}

fn decode(stream: &[u8], piece_len: usize, room: usize) -> Result<Vec<Decoded>, Malformed> {
    let (mut decoder, mut decoded) = (Decoder::default(), Vec::new());
    for mut piece in stream.chunks(piece_len) {
        while !piece.is_empty() {
            decoded.extend(decoder.decode(&mut piece, room)?);
            assert!(decoder.held() <= room);
        }
    }
    Ok(decoded)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn requests_survive_any_split(requests in vec(request(), 0..8), piece_len in 1..40usize) {
        let stream = Frame::of(&requests).pieces().collect::<Vec<_>>().concat();
        let expected: Vec<_> = requests.into_iter().map(Decoded::Whole).collect();
        prop_assert_eq!(decode(&stream, piece_len, usize::MAX)?, expected);
    }

    #[test]
    fn a_dropped_request_leaves_the_stream_in_step(requests in vec(request(), 0..8), room in 0..60usize) {
        let decoded = decode(&Frame::of(&requests).pieces().collect::<Vec<_>>().concat(), 7, room)?;
        prop_assert_eq!(decoded.len(), requests.len());
        for (decoded, sent) in decoded.iter().zip(&requests) {
            match decoded {
                Decoded::Whole(whole) => prop_assert_eq!(whole, sent),
                Decoded::Dropped(rest, _) => {
                    prop_assert_eq!(std::mem::discriminant(rest), std::mem::discriminant(sent));
                }
            }
        }
    }
}

#[test]
fn empty_keys_take_up_room() {
    let check = Frame::of(&[Request::<Vec<u8>>::Check(vec![Vec::new(); 1000])])
        .pieces()
        .collect::<Vec<_>>()
        .concat();
    assert!(matches!(decode(&check, 100, 64).unwrap()[..], [Decoded::Dropped(..)]));
}

#[test]
fn limits_are_inclusive_and_checked_before_any_payload() {
    let set_with_empty_key = [1, 0, 0, 0, 0, 0, 0, 0, 0];
    let starts: [(&[u8], _); 3] =
        [(&[3], MAX_KEY_BYTES), (&set_with_empty_key, MAX_VALUE_BYTES), (&[5], MAX_KEYS)];
    for (start, limit) in starts {
        let claim = |size: u64| decode(&[start, &size.to_le_bytes()].concat(), 1, 0);
        assert_eq!(claim(limit as u64), Ok(Vec::new()));
        for size in [limit as u64 + 1, u64::MAX] {
            assert!(
                matches!(claim(size), Err(Malformed::Limit { claimed, .. }) if claimed == size)
            );
        }
    }
    assert_eq!(decode(&[19], 1, 0), Err(Malformed::Opcode(19)));
}
