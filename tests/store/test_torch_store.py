"""`ringlet.Store` as a `torch.distributed.Store`."""

import gc
import os
import socket
import subprocess
import sys

import pytest
import torch.distributed as dist

from ringlet import Store
from store.support import (
    HOST,
    LONG,
    SHORT,
    client,
    ends_after,
    listening_on,
    master,
    server_process,
)


def test_it_has_every_method_of_its_own():
    public = {name for name in dir(dist.TCPStore) if not name.startswith("_")}
    assert public - set(vars(Store)) == {"timeout", "set_timeout", "libuvBackend"}


def test_calls_from_cpp_reach_it(store):
    outer = dist.PrefixStore("p", store)
    outer.multi_set(["a", "b"], ["1", "2"])
    outer.append("a", "0")
    outer.set("c", "x")
    outer.wait(["a"])
    assert outer.add("a", 1) == 11
    assert outer.compare_set("c", "x", "y") == outer.get("c") == b"y"
    assert outer.multi_get(["a", "b"]) == [b"11", b"2"]
    assert outer.delete_key("b")
    assert (outer.check(["b"]), outer.num_keys(), outer.has_extended_api()) == (False, 2, True)
    assert sorted(store.list_keys()) == ["p/a", "p/c"]


def test_a_prefix_store_can_set_its_timeout(store):
    outer = dist.PrefixStore("p", store)
    outer.set_timeout(SHORT)
    with ends_after(0.1), pytest.raises(dist.DistStoreError, match='"p/k"'):
        outer.get("k")


def test_a_store_that_only_cpp_holds_works_and_keeps_no_connection():
    def descriptors():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    with server_process() as server:
        before = descriptors()
        outer = dist.PrefixStore("p", client(server.port))
        for number in range(3):
            outer.clone().set("k", str(number))
            assert descriptors() == before
            assert outer.get("k") == str(number).encode()


def test_a_backend_that_is_made_by_hand_keeps_the_server():
    server = master()
    port, group = server.port, dist.ProcessGroupGloo(dist.PrefixStore("p", server), 0, 1)
    del server
    gc.collect()
    assert client(port, timeout=SHORT).num_keys() > 0
    del group
    assert not listening_on(port)


def test_timeouts_are_read_as_settings_are():
    store = master(timeout="2 min")
    assert store.timeout == LONG * 2
    with ends_after(0.1), pytest.raises(dist.DistStoreError, match="after 100ms"):
        store.wait(["never"], "100ms")
    assert client(store.port, timeout="off").add("n", 1) == 1
    with pytest.raises(ValueError, match='`timeout` is "soon", but must be a duration'):
        client(store.port, timeout="soon")


def test_it_lives_as_long_as_cpp_uses_it_and_no_longer():
    outer = dist.PrefixStore("p", master())
    gc.collect()
    clone, port = outer.clone(), outer.underlying_store.port
    del outer
    gc.collect()
    assert clone.add("n", 1) == 1
    inner = clone.underlying_store
    del clone
    gc.collect()
    again = dist.PrefixStore("p", inner)
    del inner
    gc.collect()
    assert again.add("n", 1) == 2
    del again
    gc.collect()
    assert not listening_on(port)


def test_dropping_the_master_frees_its_port_at_once(port):
    server = client(port, is_master=True)
    server.set("k", "v")
    with pytest.raises(dist.DistNetworkError, match="already in use"):
        client(port, is_master=True)
    del server
    assert client(port, is_master=True).num_keys() == 0


def test_tenants_share_a_server_until_the_last_leaves():
    first = master(multi_tenant=True)
    second = client(first.port, is_master=True, multi_tenant=True)
    assert first.add("n", 1) == 1
    del first
    assert second.add("n", 1) == 2


def test_a_master_defers_to_torchruns_agent(store, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("MASTER_ADDR", HOST)
    monkeypatch.setenv("MASTER_PORT", str(store.port))
    client(store.port, is_master=True, world_size=2).set("k", "v")
    assert store.get("k") == b"v"


def test_it_takes_over_a_listening_socket():
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    with pytest.raises(ValueError, match=f"bound to port {port}"):
        client(port ^ 1, is_master=True, master_listen_fd=listener.fileno())
    server = master(master_listen_fd=listener.detach())
    assert (server.host, server.port, server.timeout) == (HOST, port, LONG)


def test_a_clone_sees_earlier_writes_and_has_its_own_timeout(store):
    store.set("k", bytes(20 << 20))
    clone = store.clone()
    clone.set_timeout(LONG * 2)
    assert clone.check(["k"])
    assert store.timeout == LONG


def test_bad_arguments_are_explained(store):
    with pytest.raises(TypeError, match="str or bytes, not int"):
        store.set("k", 1)
    with pytest.raises(TypeError, match="a list"):
        store.wait("key")
    with pytest.raises(dist.DistStoreError, match="2 keys and 1 values"):
        store.multi_set(["a", "b"], ["1"])
    with pytest.raises(ValueError, match="0 to 65535"):
        client(65536)
    assert store.num_keys() == 0


def test_the_native_classes_need_no_torch():
    code = f"""
import sys
from ringlet._core import StoreClient, StoreServer
server = StoreServer({HOST!r}, 0)
store = StoreClient(server.host, server.port, 60)
store.set("k", b"v")
for call in (lambda: store.get("x", 0.01), lambda: store.add("k", 1), server.close, store.num_keys):
    try:
        call()
    except Exception as error:
        print(type(error).__name__)
print("torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["TimeoutError", "RuntimeError", "ConnectionError", "False"]
