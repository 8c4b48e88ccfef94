"""Addresses, limits, the token, and clients that misbehave."""

import contextlib
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys

import pytest
import torch.distributed as dist

from harness import eventually
from ringlet import Store
from store.support import (
    HOST,
    MIB,
    VALIDATE,
    bare,
    client,
    field,
    listening_on,
    master,
    peak_mib,
    server_process,
)

SET, GET, CHECK, PING = b"\x01", b"\x03", b"\x05", b"\x0d"
LOOPBACK_4, LOOPBACK_6 = "0100007F", "0" * 24 + "01000000"


def is_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


def test_only_the_given_address_listens(store):
    assert listening_on(store.port) == {LOOPBACK_4}
    named = Store("localhost", 0, is_master=True)
    assert {LOOPBACK_4} <= listening_on(named.port) <= {LOOPBACK_4, LOOPBACK_6}


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")
    server = Store("::1", 0, is_master=True)
    assert listening_on(server.port) == {LOOPBACK_6}
    assert dist.TCPStore("::1", server.port).add("n", 1) == 1


def test_a_host_name_that_means_loopback_listens_everywhere(tmp_path):
    (tmp_path / "hosts").write_text("127.0.1.1 node7\n")
    isolated = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec"]
    prepare = f"ip link set lo up; mount --bind {tmp_path}/hosts /etc/hosts"
    if subprocess.run(["env", *isolated, prepare], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    code = (
        "from ringlet._core import StoreClient, StoreServer; server = StoreServer('node7', 0);"
        "print(StoreClient('127.0.0.9', server.port, 10).add('n', 7))"
    )
    command = [*isolated, f'{prepare}; exec "$0" -c "$1"', sys.executable, code]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "7\n"
    assert "'node7' resolves only to a loopback address" in result.stderr


@pytest.mark.parametrize("text", ["text", "", "12 monkeys", "1.5", "9" * 20])
def test_add_on_text_names_the_key_and_changes_nothing(store, text):
    store.set("motto", text)
    with pytest.raises(dist.DistStoreError, match=r'"motto".* not a 64-bit integer'):
        store.add("motto", 1)
    assert store.get("motto") == text.encode()


def test_a_sum_does_not_wrap(store):
    store.add("n", 2**63 - 1)
    with pytest.raises(dist.DistStoreError, match="overflow"):
        store.add("n", 1)
    assert store.add("n", 0) == 2**63 - 1


def test_a_value_of_20_mib_is_stored(store):
    value = os.urandom(20 * MIB)
    store.set("k", value)
    assert store.get("k") == value
    assert client(store.port, dist.TCPStore).get("k") == value


def test_the_limits_are_inclusive_and_lose_nothing(store):
    store.set("k" * 8192, bytes(256 * MIB))
    with pytest.raises(dist.DistStoreError, match="8193, over the store's limit of 8192"):
        store.set("k" * 8193, "")
    with pytest.raises(dist.DistStoreError, match="256 MiB"):
        store.set("k" * 8192, bytes(256 * MIB + 1))
    with pytest.raises(dist.DistStoreError, match="limit of 131072"):
        store.check(["k"] * 131_073)
    store.append("k" * 8192, "x")
    with pytest.raises(dist.DistStoreError, match="256 MiB"):
        store.num_keys()
    assert len(store.get("k" * 8192)) == 256 * MIB


def test_a_full_store_refuses_at_the_next_reply(monkeypatch):
    monkeypatch.setenv("RINGLET_STORE_MAX_BYTES", "1 MiB")
    store = master()
    store.set("k", bytes(600_000))
    store.set("other", bytes(600_000))
    with pytest.raises(dist.DistStoreError, match=r'"other".*RINGLET_STORE_MAX_BYTES'):
        store.get("never")
    assert store.list_keys() == ["k"]
    assert store.delete_key("k")
    store.set("other", bytes(600_000))
    assert store.get("other") == bytes(600_000)


def test_pending_waits_have_a_limit(monkeypatch):
    monkeypatch.setenv("RINGLET_STORE_MAX_BYTES", "1 MiB")
    store = master()
    with pytest.raises(dist.DistStoreError, match=r"wait for 9000 keys.*limit is 1048576"):
        store.wait(map(str, range(9000)))
    assert store.add("n", 1) == 1


def test_a_bad_limit_is_explained(monkeypatch):
    monkeypatch.setenv("RINGLET_STORE_MAX_BYTES", "plenty")
    with pytest.raises(ValueError, match=r'RINGLET_STORE_MAX_BYTES is "plenty".* a size such as'):
        master()


def test_memory_follows_neither_claims_nor_refused_values_nor_unread_replies():
    with server_process("--max-bytes", "8M") as server, contextlib.ExitStack() as stack:
        store = client(server.port)
        store.set("big", bytes(4 * MIB))
        assert store.check(["big"])
        before = peak_mib(server)
        for _ in range(50):
            claim = SET + field(b"/k") + struct.pack("<Q", 256 * MIB) + b"only this"
            stack.enter_context(bare(server.port)).sendall(VALIDATE + claim)
            stack.enter_context(bare(server.port)).sendall(VALIDATE + (GET + field(b"/big")) * 500)
        store.set("huge", bytes(200 * MIB))
        with pytest.raises(dist.DistStoreError, match="too full"):
            store.num_keys()
        assert peak_mib(server) - before < 40
        assert store.get("big") == bytes(4 * MIB)


def test_a_slow_reader_gets_every_reply_in_the_end(store):
    value = os.urandom(100_000)
    store.set("k", value)
    assert store.check(["k"])
    with bare(store.port) as slow:
        slow.sendall(VALIDATE + (GET + field(b"/k")) * 300)
        assert store.add("n", 1) == 1
        assert slow.makefile("rb").read(len(field(value)) * 300) == field(value) * 300


def test_writes_just_before_a_close_are_applied(store):
    with bare(store.port) as hasty:
        hasty.sendall(
            VALIDATE + b"".join(SET + field(b"/%d" % n) + field(b"") for n in range(50_000))
        )
    store.wait(["49999"])
    assert store.num_keys() == 50_000


@pytest.mark.parametrize(
    "garbage",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        VALIDATE + b"\x63",
        VALIDATE + GET + b"\xff" * 8,
        VALIDATE + CHECK + b"\xff" * 8,
        VALIDATE * 2,
    ],
)
def test_garbage_closes_only_its_own_connection(store, garbage):
    with bare(store.port) as connection:
        connection.sendall(garbage)
        assert is_closed(connection)
    assert store.add("n", 1) == 1


def test_clients_that_leave_mid_wait_free_their_descriptors():
    with server_process() as server:
        store = client(server.port)
        before = len(os.listdir(f"/proc/{server.pid}/fd"))
        for _ in range(100):
            with bare(server.port) as waiter:
                waiter.sendall(VALIDATE + b"\x06" + struct.pack("<Q", 1) + field(b"/q"))
                waiter.sendall(PING + b"ping")
                assert waiter.recv(4) == b"ping"
        eventually(lambda: len(os.listdir(f"/proc/{server.pid}/fd")) == before)
        store.queue_push("q", "v")
        assert store.queue_pop("q") == b"v"


def test_running_out_of_descriptors_does_not_stop_the_server():
    with server_process() as server, contextlib.ExitStack() as stack:
        store = client(server.port)
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (32, 32))
        for _ in range(40):
            stack.enter_context(bare(server.port))
        assert "ulimit -n" in server.stderr.readline()
        assert store.add("n", 1) == 1
        # The silent connections are still open, and have to give way.
        assert client(server.port).add("n", 1) == 2


def test_only_holders_of_the_token_get_in(monkeypatch):
    monkeypatch.setenv("RINGLET_STORE_TOKEN", "open sesame")
    server = master()
    holder = client(server.port)
    monkeypatch.setenv("RINGLET_STORE_TOKEN", "open barley")
    with pytest.raises(dist.DistStoreError, match="rejected this client's token"):
        client(server.port)
    monkeypatch.delenv("RINGLET_STORE_TOKEN")
    with pytest.raises(dist.DistStoreError, match="requires a token; set RINGLET_STORE_TOKEN"):
        client(server.port)
    with pytest.raises(dist.DistNetworkError):
        client(server.port, dist.TCPStore).add("n", 1)
    assert holder.clone().add("n", 1) == 1


def test_blanks_and_quotes_around_a_token_do_not_count_but_make_none_empty(monkeypatch):
    monkeypatch.setenv("RINGLET_STORE_TOKEN", "open sesame\n")
    server = master()
    monkeypatch.setenv("RINGLET_STORE_TOKEN", ' "open sesame"')
    assert client(server.port).add("n", 1) == 1
    monkeypatch.setenv("RINGLET_STORE_TOKEN", " ")
    server = master()
    monkeypatch.delenv("RINGLET_STORE_TOKEN")
    with pytest.raises(dist.DistStoreError, match="requires a token"):
        client(server.port)


def test_the_token_stays_off_the_wire_and_a_replay_fails(monkeypatch, threads):
    monkeypatch.setenv("RINGLET_STORE_TOKEN", "open sesame")
    server = master()
    with socket.create_server((HOST, 0)) as relay:
        call = threads.submit(lambda: client(relay.getsockname()[1]).add("n", 1))
        with relay.accept()[0] as near, bare(server.port) as far:
            heard = {near: b"", far: b""}
            while data := (source := select.select([near, far], [], [])[0][0]).recv(4096):
                heard[source] += data
                (far if source is near else near).sendall(data)
    assert call.result() == 1
    assert b"sesame" not in heard[near] + heard[far]
    with bare(server.port) as replay:
        replay.sendall(heard[near])
        eventually(lambda: not replay.recv(4096))
    assert server.get("n") == b"1"


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_the_command_needs_no_torch_and_stops_cleanly(stop):
    with server_process() as server:
        assert client(server.port).add("n", 1) == 1
        assert client(server.port, dist.TCPStore).add("n", 1) == 2
        with open(f"/proc/{server.pid}/maps") as maps:
            assert "libtorch" not in maps.read()
        server.send_signal(stop)
        assert (server.wait(), server.stderr.read()) == (0, "")


def test_the_command_explains_a_port_that_is_taken(store):
    options = ["--host", HOST, "--port", str(store.port)]
    command = [sys.executable, "-m", "ringlet", "store", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith(f"ringlet store: cannot serve a store on {HOST}:{store.port}")
