"""Our client and server against torch's, in all four pairings."""

import itertools
import random
import socket
from datetime import timedelta

import pytest
import torch.distributed as dist

from ringlet import Store
from store.support import LONG, MIB, TORCH_HAS_BARRIER, client, master
from versions import needs_tls

KINDS = [dist.TCPStore, Store]
PAIRINGS = list(itertools.product(KINDS, KINDS))
each_pairing = pytest.mark.parametrize(
    ("server_kind", "client_kind"), PAIRINGS, ids=lambda kind: kind.__name__
)

TEXTS = ["a", "b", "a/b", "", "é", "k" * 300]
COUNTERS = ["n", "m"]
QUEUES = ["q", "a"]


def random_call(rng):
    def value():
        return rng.choice([b"", b"x", "text", b"\0\xff", rng.randbytes(rng.choice([300, 70_000]))])

    def some(keys):
        return rng.sample(keys, rng.randrange(4))

    text, counter, queue = rng.choice(TEXTS), rng.choice(COUNTERS), rng.choice(QUEUES)
    everything = [*TEXTS, *COUNTERS, "q"]
    key, keys, written = rng.choice(everything), some(everything), some(TEXTS)
    calls = [
        ("set", text, value()),
        ("set", counter, str(rng.randrange(-99, 99))),
        ("append", text, value()),
        ("multi_set", written, [value() for _ in written]),
        ("compare_set", text, value(), value()),
        ("add", counter, rng.randrange(-(2**40), 2**40)),
        ("get", key),
        ("multi_get", keys),
        ("wait", keys),
        ("check", keys),
        ("delete_key", key),
        ("num_keys",),
        ("list_keys",),
        ("queue_push", queue, value()),
        ("queue_pop", queue, False),
        ("queue_pop", "q", True),
        ("queue_len", queue),
    ]
    if TORCH_HAS_BARRIER:
        calls.append(("barrier", f"barrier{rng.randrange(9)}", rng.randrange(1, 3)))
    return rng.choice(calls)


def will_wait(store, method, *arguments):
    match method:
        case "get":
            return not store.check(arguments)
        case "multi_get" | "wait":
            return not store.check(arguments[0])
        case "queue_pop":
            return arguments[1] and not store.queue_len(arguments[0])
        case "barrier":
            return arguments[1] == 2 and not store.check(arguments[:1])
    return False


def answer(store, call):
    # A short timeout for every call would make the answers depend on the machine's load.
    store.set_timeout(timedelta(milliseconds=2) if will_wait(store, *call) else LONG)
    try:
        result = getattr(store, call[0])(*call[1:])
    except dist.DistError as error:
        return type(error)
    finally:
        store.set_timeout(LONG)
    return sorted(result) if call[0] == "list_keys" else result


@pytest.mark.parametrize("seed", [*range(6), pytest.param("tls", marks=needs_tls)])
def test_random_calls_get_the_same_answers(seed, request):
    if seed == "tls":
        request.getfixturevalue("tls_variables")
    rng = random.Random(seed)
    servers = [master(kind, world_size=1) for kind, _ in PAIRINGS]
    stores = [client(s.port, kind) for s, (_, kind) in zip(servers, PAIRINGS, strict=True)]
    for step in range(400):
        call = random_call(rng)
        answers = [answer(store, call) for store in stores]
        assert answers == answers[:1] * 4, f"step {step}: {call!r:.200}"


@each_pairing
def test_waits_are_woken_by_another_client(server_kind, client_kind, threads):
    server = master(server_kind)
    got = threads.submit(client(server.port, client_kind).get, "a")
    both = threads.submit(client(server.port, client_kind).multi_get, ["a", "n"])
    popped = threads.submit(client(server.port, client_kind).queue_pop, "q")
    server.set("a", "1")
    server.add("n", 2)
    server.queue_push("q", "3")
    assert (got.result(), both.result(), popped.result()) == (b"1", [b"1", b"2"], b"3")


@pytest.mark.skipif(not TORCH_HAS_BARRIER, reason="this TCPStore has no barrier")
@pytest.mark.parametrize("server_kind", KINDS)
def test_both_clients_meet_at_one_barrier(server_kind, threads):
    server = master(server_kind)
    stores = [client(server.port, kind) for kind in KINDS * 3]
    list(threads.map(lambda store: store.barrier("b", 6), stores))
    assert server.get("b") == b"6"


@each_pairing
def test_a_master_waits_for_its_workers(server_kind, client_kind, threads, port):
    listener = socket.create_server(("127.0.0.1", port))
    options = {"world_size": 3, "is_master": True, "master_listen_fd": listener.detach()}
    server = threads.submit(client, port, server_kind, **options)
    first = client(port, client_kind, world_size=3)
    assert not server.done()
    client(port, client_kind, world_size=3)
    assert server.result().num_keys() == first.num_keys() == 1


def test_what_torchs_server_would_drop_is_refused_before_sending():
    server = master(dist.TCPStore)
    store = client(server.port)
    store.set("k" * 8191, bytes(8 * MIB))
    with pytest.raises(dist.DistStoreError, match="torch's, which takes 8 MiB"):
        store.set("k", bytes(8 * MIB + 1))
    with pytest.raises(dist.DistStoreError, match="limit of 8191"):
        store.set("k" * 8192, "")
    assert store.num_keys() == 1


def test_our_client_outlives_a_drop_by_torchs_server():
    server = master(dist.TCPStore)
    store = client(server.port)
    store.set("k", "text")
    with pytest.raises(dist.DistNetworkError, match="torch's server refused"):
        store.add("k", 1)
    assert store.get("k") == b"text"


def test_torchs_client_is_dropped_in_place_of_an_error(store):
    store.set("k", "text")
    assert store.check(["k"])
    with pytest.raises(dist.DistNetworkError):
        client(store.port, dist.TCPStore).add("k", 1)
    assert store.get("k") == b"text"
