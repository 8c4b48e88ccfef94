"""Deadlines, signals, threads and forks."""

import os
import signal
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from harness import eventually
from store.support import (
    HOST,
    MIB,
    SHORT,
    client,
    ends_after,
    in_forks,
    master,
    server_process,
)


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)


def test_a_thread_that_waits_does_not_hold_up_the_one_that_sets(on_either, threads):
    def announce_and_get(key):
        on_either.add("waiting", 1)
        return on_either.get(key)

    waiters = [threads.submit(announce_and_get, key) for key in "abc"]
    eventually(lambda: on_either.add("waiting", 0) == 3)
    on_either.multi_set(["a", "b", "c"], ["1", "2", "3"])
    assert [waiter.result() for waiter in waiters] == [b"1", b"2", b"3"]


def test_threads_see_their_own_writes_while_others_wait(on_either, threads):
    def play(player):
        for turn in range(100):
            value = bytes([turn]) * (MIB if turn % 25 == 0 else 1)
            on_either.set(f"own{player}", value)
            assert on_either.get(f"own{player}") == value
            on_either.set(f"{player}/{turn}", str(turn))
            assert on_either.get(f"{(player + 1) % 6}/{turn}") == str(turn).encode()

    list(threads.map(play, range(6)))


def test_no_queued_value_is_lost_to_a_timeout(on_either, threads):
    consumer = on_either.clone()
    consumer.set_timeout(timedelta(milliseconds=1))

    def consume():
        values = []
        while b"end" not in values:
            try:
                values.append(consumer.queue_pop("q"))
            except dist.DistStoreError as error:
                if "waiting for a value in the queue" not in str(error):
                    raise
        return values[:-1]

    consumers = [threads.submit(consume) for _ in range(3)]
    for value in [*map(str, range(200)), "end", "end", "end"]:
        on_either.queue_push("q", value)
        time.sleep(0.001)
    assert sorted(int(value) for c in consumers for value in c.result()) == list(range(200))


def test_a_timeout_names_only_the_missing_keys(on_either):
    on_either.set("here", "1")
    with ends_after(0.1), pytest.raises(dist.DistStoreError, match='the keys "x", "y"; '):
        on_either.wait(["x", "here", "y"], SHORT)
    with pytest.raises(dist.DistStoreError, match='"15" and 2984 more'):
        on_either.wait([str(number) for number in range(3000)], SHORT)
    assert on_either.get("here") == b"1"


def test_a_timeout_of_zero_finds_what_is_there(on_either):
    on_either.set("here", "1")
    on_either.set_timeout(timedelta(0))
    assert on_either.multi_get(["here"]) == [b"1"]
    with pytest.raises(dist.DistStoreError, match='"gone"'):
        on_either.get("gone")


def test_timeouts_say_how_many_ranks_came(store, port):
    with pytest.raises(dist.DistStoreError, match=r'barrier "b".* 1 of 3 ranks came'):
        store.barrier("b", 3, SHORT)
    with pytest.raises(dist.DistStoreError, match=r"start-up.* 1 of 2 ranks came") as caught:
        client(port, is_master=True, world_size=2, timeout=SHORT)
    assert client(port, is_master=True).port == port, f"{caught} keeps the port"


@pytest.mark.parametrize(
    "call",
    [
        lambda store: store.get("k"),
        lambda store: store.add("n", 1),
        lambda store: store.set("k", bytes(64 * MIB)),
        lambda store: store.clone(),
    ],
    ids=["get", "add", "large-set", "clone"],
)
def test_a_stopped_server_raises_at_the_timeout(call):
    with server_process() as server:
        store = client(server.port)
        store.set("before", "1")
        freeze(server)
        store.set_timeout(SHORT)
        with ends_after(0.1), pytest.raises(dist.DistStoreError, match="does not answer"):
            call(store)
        server.send_signal(signal.SIGCONT)
        store.set_timeout(timedelta(days=1000))
        assert store.get("before") == b"1"


@pytest.mark.parametrize("block", [True, False])
@pytest.mark.parametrize("size", [1, 8 * MIB])
def test_a_pop_that_a_stopped_server_does_not_answer_loses_nothing(block, size):
    with server_process() as server:
        store, values = client(server.port), [os.urandom(size), b"second"]
        for value in values:
            store.queue_push("q", value)
        assert store.queue_len("q") == 2
        freeze(server)
        store.set_timeout(SHORT)
        with pytest.raises(dist.DistStoreError, match="does not answer"):
            store.queue_pop("q", block)
        server.send_signal(signal.SIGCONT)
        store = client(server.port)
        eventually(lambda: store.queue_len("q") == 2)
        assert [store.queue_pop("q"), store.queue_pop("q")] == values


def test_a_dead_server_ends_a_wait_and_its_successor_is_not_mistaken_for_it(port, threads):
    with server_process(port=port):
        store = client(port)
        waiter = threads.submit(store.get, "never")
    with ends_after(0), pytest.raises(dist.DistNetworkError, match="lost the connection"):
        waiter.result()
    with server_process(port=port), pytest.raises(dist.DistNetworkError, match="was restarted"):
        store.num_keys()


def test_a_client_waits_for_a_late_server(port, threads):
    early = threads.submit(client, port)
    time.sleep(0.2)
    server = client(port, is_master=True)
    server.set("k", "v")
    assert early.result().get("k") == b"v"


def test_connecting_ends_at_the_timeout(port):
    with ends_after(0.1), pytest.raises(dist.DistNetworkError, match=f"{port}: .*refused"):
        client(port, timeout=SHORT)
    with socket.create_server((HOST, 0)) as mute:
        mute_port = mute.getsockname()[1]
        with ends_after(0.1), pytest.raises(dist.DistNetworkError, match="no answer"):
            client(mute_port, timeout=SHORT)


def test_another_service_on_the_port_is_reported(threads):
    with socket.create_server((HOST, 0)) as listener:
        attempt = threads.submit(client, listener.getsockname()[1])
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            with pytest.raises(dist.DistNetworkError, match="does not answer as a store"):
                attempt.result()


@pytest.mark.parametrize("call", ["get", "queue_pop", "barrier", "connect", "start-up"])
def test_ctrl_c_ends_a_wait(call, store, port):
    calls = {
        "get": lambda: store.get("never"),
        "queue_pop": lambda: store.queue_pop("q"),
        "barrier": lambda: store.barrier("b", 2),
        "connect": lambda: client(port),
        "start-up": lambda: master(world_size=2),
    }
    # The timer is a Python thread, so it fires only if the call has let go of the GIL.
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    with ends_after(0.2), pytest.raises(KeyboardInterrupt):
        (timer.start(), calls[call]())
    assert store.add("n", 1) == 1


def test_forked_children_share_a_client_with_a_waiting_parent(on_either, threads):
    waiter = threads.submit(on_either.get, "done")
    sums = in_forks(lambda _: [on_either.add("n", 1) for _ in range(50)], range(3))
    assert sorted(total for child in sums for total in child) == list(range(1, 151))
    on_either.set("done", "yes")
    assert waiter.result() == b"yes"


def test_a_child_that_drops_the_master_leaves_it_serving():
    masters = [master()]
    assert in_forks(lambda _: masters.clear(), [0]) == [None]
    assert masters[0].add("n", 1) == 1


def test_a_forked_child_does_not_hide_the_servers_end():
    server = master()
    store = client(server.port)
    lifeline, childs_end = socket.socketpair()
    if (child := os.fork()) == 0:
        lifeline.close()
        os._exit(len(childs_end.recv(1)))
    with lifeline, childs_end:
        del server
        with ends_after(0), pytest.raises(dist.DistNetworkError):
            store.get("never")
    os.waitpid(child, 0)
