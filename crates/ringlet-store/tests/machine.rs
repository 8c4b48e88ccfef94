//! The server's logic, with no sockets: races are played out in a chosen order.

use ringlet_store::machine::{ClientId, Machine, Violation};
use ringlet_store::protocol::Request::{self, *};
use ringlet_store::protocol::{Frame, Greeting, HELLO_KEY, MAGIC, Status, VERSION};
use ringlet_work::handshake::{Handshake, Refusal, Secret};

const DONE: u8 = Status::Done as u8;
const CANCELLED: u8 = Status::Cancelled as u8;

struct Bench(Machine);

impl Bench {
    fn new(max_bytes: usize) -> Self {
        Self(Machine::new(max_bytes, None, &[1; 32]))
    }

    fn try_send(&mut self, client: ClientId, requests: &[Request]) -> Result<(), Violation> {
        self.0.receive(client, &mut &Frame::of(requests).pieces().collect::<Vec<_>>().concat()[..])
    }

    /// Returns all that the client has been sent since it last looked.
    fn send(&mut self, client: ClientId, requests: &[Request]) -> Vec<u8> {
        assert!(self.try_send(client, requests).is_ok());
        let send_queue = self.0.send_queue(client);
        let bytes = send_queue.pieces().collect::<Vec<_>>().concat();
        send_queue.advance(bytes.len());
        bytes
    }

    fn read(&mut self, client: ClientId) -> Vec<u8> {
        self.send(client, &[])
    }

    fn torch(&mut self) -> ClientId {
        let client = self.0.open();
        assert_eq!(self.send(client, &[Validate(MAGIC), Ping(9)]), [9, 0, 0, 0]);
        client
    }

    fn ringlet(&mut self) -> ClientId {
        let client = self.0.open();
        let reply = self.send(client, &[Validate(MAGIC), Get(HELLO_KEY.into())]);
        assert!(Greeting::parse(&reply[8..]).is_some());
        client
    }

    /// Returns the client, and the bytes that got it in.
    fn prove(&mut self, token: &Secret) -> Result<(ClientId, Vec<u8>), Violation> {
        let (client, mut said) = (self.ringlet(), Vec::new());
        let mut handshake = Handshake::dial(token, VERSION, [7; 16], []);
        while handshake.established().is_none() {
            let bytes = handshake.take_outgoing();
            bytes.chunks(5).try_for_each(|mut piece| self.0.receive(client, &mut piece))?;
            handshake.feed(&self.read(client))?;
            said.extend(bytes);
        }
        Ok((client, said))
    }
}

fn b(text: &str) -> Vec<u8> {
    text.into()
}

fn done_with(values: &[&str]) -> Vec<u8> {
    let field = |value: &&str| [&(value.len() as u64).to_le_bytes(), value.as_bytes()].concat();
    [DONE].into_iter().chain(values.iter().flat_map(field)).collect()
}

fn refusal(reply: &[u8]) -> String {
    assert_eq!(reply[0], Status::Refused as u8);
    String::from_utf8_lossy(&reply[9..]).into()
}

#[test]
fn no_wake_up_follows_a_cancellation() {
    let mut bench = Bench::new(1 << 20);
    let (early, late, writer) = (bench.torch(), bench.torch(), bench.torch());
    assert_eq!(bench.send(early, &[Wait(vec![b("k")]), Cancel]), [CANCELLED]);
    bench.send(late, &[Wait(vec![b("k"), b("k")])]);
    bench.send(writer, &[Set(b("k"), b("v"))]);
    assert_eq!(bench.send(late, &[Cancel]), [DONE, CANCELLED]);
    assert_eq!(bench.read(early), []);
}

#[test]
fn a_deleted_key_still_ends_a_wait_but_not_a_fetch() {
    let mut bench = Bench::new(1 << 20);
    let (waiter, fetcher, writer) = (bench.torch(), bench.ringlet(), bench.torch());
    bench.send(waiter, &[Wait(vec![b("a"), b("b")])]);
    bench.send(fetcher, &[Fetch(vec![b("a"), b("b")])]);
    bench.send(writer, &[Set(b("a"), b("1")), Delete(b("a")), Set(b("b"), b("2"))]);
    assert_eq!((bench.read(waiter), bench.read(fetcher)), (vec![DONE], vec![]));
    bench.send(writer, &[Set(b("a"), b("3")), Delete(b("a"))]);
    assert_eq!(bench.read(fetcher), done_with(&["3", "2"]));
}

#[test]
fn a_failed_compare_set_wakes_nobody() {
    let mut bench = Bench::new(1 << 20);
    let (waiter, writer) = (bench.torch(), bench.ringlet());
    bench.send(waiter, &[Wait(vec![b("k")])]);
    assert_eq!(bench.send(writer, &[CompareSet(b("k"), b("old"), b("new"))]), done_with(&["old"]));
    assert_eq!(bench.read(waiter), []);
}

#[test]
fn a_barrier_opens_at_its_count_and_no_sooner() {
    let mut bench = Bench::new(1 << 20);
    let (first, second) = (bench.torch(), bench.torch());
    bench.send(first, &[Barrier(b("k"), 3)]);
    bench.send(second, &[Add(b("k"), 1)]);
    assert_eq!(bench.read(first), []);
    assert_eq!(bench.send(second, &[Barrier(b("k"), 3)]), [DONE]);
    assert_eq!(bench.read(first), [DONE]);
}

#[test]
fn pushes_serve_the_living_in_order_of_arrival() {
    let mut bench = Bench::new(1 << 20);
    let [gone, first, third, watcher, writer] = [(); 5].map(|()| bench.ringlet());
    let second = bench.torch();
    bench.send(gone, &[Take(b("q"))]);
    bench.send(first, &[Take(b("q"))]);
    bench.send(second, &[Wait(vec![b("q")])]);
    bench.send(third, &[Take(b("q"))]);
    bench.send(watcher, &[Wait(vec![b("q")])]);
    bench.0.close(gone);
    bench.send(writer, &[Push(b("q"), b("1"))]);
    assert_eq!((bench.read(first), bench.read(watcher)), (done_with(&["1"]), vec![DONE]));
    assert_eq!(bench.read(second), []);
    bench.send(writer, &[Push(b("q"), b("2"))]);
    assert_eq!((bench.read(second), bench.read(third)), (vec![DONE], vec![]));
}

#[test]
fn a_value_goes_to_the_next_taker_if_the_woken_client_leaves() {
    let mut bench = Bench::new(1 << 20);
    let (woken, next, writer) = (bench.torch(), bench.ringlet(), bench.ringlet());
    bench.send(woken, &[Wait(vec![b("q")])]);
    bench.send(next, &[Take(b("q"))]);
    bench.send(writer, &[Push(b("q"), b("1"))]);
    bench.0.close(woken);
    assert_eq!(bench.read(next), done_with(&["1"]));
}

#[test]
fn a_value_that_its_taker_gave_up_on_is_next_again() {
    let mut bench = Bench::new(1 << 20);
    let [quitter, other] = [(); 2].map(|()| bench.ringlet());
    bench.send(other, &[Push(b("q"), b("1")), Push(b("q"), b("2"))]);
    bench.send(quitter, &[Take(b("q")), Cancel, Requeue, Pop(b("q")), Requeue, Requeue]);
    assert_eq!(bench.send(other, &[Take(b("q"))]), done_with(&["1"]));
    bench.send(quitter, &[Take(b("q"))]);
    assert_eq!(bench.send(other, &[Take(b("q"))]), []);
    bench.send(quitter, &[Requeue]);
    assert_eq!(bench.read(other), done_with(&["2"]));
    // A value that was read stays taken, though the next pop is given up on.
    bench.send(other, &[Take(b("q")), Cancel, Requeue]);
    assert_eq!(bench.send(other, &[QueueLen(b("q"))]), [DONE, 0, 0, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn pending_waits_share_a_limit() {
    let mut bench = Bench::new(1 << 20);
    let [first, second, writer] = [(); 3].map(|()| bench.ringlet());
    let keys = || (0..5000).map(|number| b(&number.to_string())).collect::<Vec<_>>();
    assert_eq!(bench.send(first, &[Wait(keys())]), []);
    for wait in [Wait(keys()), Fetch(keys())] {
        let reason = refusal(&bench.send(second, &[wait]));
        assert!(reason.contains("5000 keys") && reason.contains("limit is 1048576"), "{reason}");
    }
    bench.send(first, &[Cancel]);
    assert_eq!(bench.send(second, &[Fetch(keys())]), []);
    bench.send(writer, &[MultiSet(keys().into_iter().map(|key| (key, b(""))).collect())]);
    assert_eq!(bench.read(second), done_with(&[""; 5000]));
    assert_eq!(bench.send(first, &[Wait(vec![b("absent"); 5000])]), []);
    assert_eq!(bench.send(second, &[Fetch(keys())])[0], DONE, "it need not wait");
}

#[test]
fn a_wait_for_several_keys_takes_no_turn_at_a_queue() {
    let mut bench = Bench::new(1 << 20);
    let [watcher, first, second, writer] = [(); 4].map(|()| bench.torch());
    bench.send(watcher, &[Wait(vec![b("q"), b("r")])]);
    bench.send(first, &[Wait(vec![b("q")])]);
    bench.send(second, &[Wait(vec![b("r")])]);
    bench.send(writer, &[Push(b("q"), b("1"))]);
    assert_eq!((bench.read(watcher), bench.read(first)), (vec![], vec![DONE]));
    bench.send(first, &[Pop(b("q"))]);
    bench.send(first, &[Wait(vec![b("r")])]);
    bench.send(writer, &[Push(b("r"), b("2"))]);
    assert_eq!((bench.read(watcher), bench.read(second)), (vec![DONE], vec![DONE]));
    bench.0.close(watcher);
    assert_eq!(bench.read(first), [], "the value is the second's");
}

#[test]
fn a_wait_confirms_the_writes_before_it() {
    let mut bench = Bench::new(1 << 20);
    let client = bench.ringlet();
    let requests = [Set(b("a"), b("1")), Fetch(vec![b("b")])];
    assert_eq!(bench.send(client, &requests), [Status::Parked as u8]);
    assert_eq!(bench.send(client, &[Cancel, Fetch(vec![b("b")])]), [CANCELLED]);
}

#[test]
fn a_refused_write_takes_the_place_of_the_next_call() {
    let mut bench = Bench::new(1000);
    let client = bench.ringlet();
    let pairs = vec![(b("kept"), b("changed")), (b("big"), vec![0; 1000])];
    let writes = [Set(b("kept"), b("1")), MultiSet(pairs), Push(b("q"), vec![0; 2 << 20])];
    assert_eq!(bench.send(client, &writes), []);
    let reason = refusal(&bench.send(client, &[Add(b("kept"), 1)]));
    assert!(reason.contains("limit is 1000") && reason.contains("1 more"), "{reason}");
    assert_eq!(bench.send(client, &[Get(b("kept"))]), done_with(&["1"]));
}

#[test]
fn room_that_is_freed_can_be_used_again() {
    let mut bench = Bench::new(1000);
    let client = bench.ringlet();
    let big = || vec![0; 700];
    for _ in 0..5 {
        let twice = MultiSet(vec![(b("k"), big()), (b("k"), big())]);
        let requests = [Set(b("k"), big()), twice, Append(b("k"), b("tail")), Delete(b("k"))];
        assert_eq!(bench.send(client, &requests)[0], DONE);
        assert_eq!(bench.send(client, &[Push(b("q"), big()), Pop(b("q"))])[0], DONE);
    }
}

#[test]
fn a_client_that_does_not_read_is_not_heard() {
    let mut bench = Bench::new(1 << 30);
    let client = bench.torch();
    bench.send(client, &[Set(b("k"), vec![0; 1 << 20])]);
    let gets = Frame::of(&vec![Request::<Vec<u8>>::Get(b("k")); 100])
        .pieces()
        .collect::<Vec<_>>()
        .concat();
    let mut input = &gets[..];
    bench.0.receive(client, &mut input).unwrap();
    assert_eq!(input.len(), gets.len() / 100 * 99);
}

#[test]
fn only_a_fresh_proof_of_the_token_admits() {
    let token = Secret::new(b"secret", b"store");
    let mut bench = Bench(Machine::new(1 << 20, Some(token.clone()), &[1; 32]));
    let (holder, recording) = bench.prove(&token).unwrap();
    assert_eq!(bench.send(holder, &[Set(b("k"), b("1"))]), []);

    let is_denied = |error| matches!(error, Violation::Handshake(Refusal::Unauthenticated));
    let replayer = bench.ringlet();
    assert!(is_denied(bench.0.receive(replayer, &mut &recording[..]).unwrap_err()));
    assert!(is_denied(bench.prove(&Secret::new(b"guess", b"store")).unwrap_err()));
    for request in [Set(b("k"), b("2")), Set(b("k"), vec![2; 999]), Get(b("k")), NumKeys] {
        let (torch, ours, request) = (bench.torch(), bench.ringlet(), [request]);
        assert!(matches!(bench.try_send(torch, &request), Err(Violation::NoToken)));
        assert!(is_denied(bench.try_send(ours, &request).unwrap_err()));
    }
    assert_eq!(bench.send(holder, &[Get(b("k"))]), done_with(&["1"]));
}

#[test]
fn requests_out_of_turn_close_the_connection() {
    let mut bench = Bench::new(1 << 20);
    let wait = || Wait(vec![b("k")]);
    for requests in [
        vec![Ping(1)],
        vec![Validate(MAGIC + 1)],
        vec![Validate(MAGIC), Validate(MAGIC)],
        vec![Validate(MAGIC), Take(b("q"))],
        vec![Validate(MAGIC), wait(), wait()],
    ] {
        let client = bench.0.open();
        assert!(bench.try_send(client, &requests).is_err(), "{requests:?}");
    }
}
