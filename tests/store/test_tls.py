"""TLS between a client and a server, either of which may be torch's."""

import os
import random
import select
import signal
import socket
import ssl
import struct
import threading

import pytest
import torch.distributed as dist

from harness import eventually
from ringlet import Store
from store.certificates import Authority
from store.support import (
    HOST,
    MIB,
    SHORT,
    VALIDATE,
    bare,
    client,
    ends_after,
    field,
    in_forks,
    master,
)
from versions import needs_tls

TORCH = pytest.param(dist.TCPStore, marks=needs_tls)
each_pairing = pytest.mark.parametrize(
    ("server_kind", "client_kind"),
    [
        (Store, Store),
        pytest.param(Store, dist.TCPStore, marks=needs_tls),
        pytest.param(dist.TCPStore, Store, marks=needs_tls),
    ],
)


@pytest.fixture(scope="module")
def flawed(authority, tls):
    """Arguments that trust the right CA, with a certificate that it does not vouch for."""
    stranger = Authority(authority.folder, "other").issue("stranger")
    return {
        "stranger": {**stranger, "tls_ca": tls["tls_ca"]},
        "expired": authority.issue("expired", days=-1),
        "mail": authority.issue("mail", "extendedKeyUsage=emailProtection"),
        "ca": authority.own,
    }


def is_logged(server, caplog, text):
    return server._server.running and text in caplog.text


def context_of(tls, protocol):
    context = ssl.SSLContext(protocol)
    context.check_hostname = False
    context.load_verify_locations(tls["tls_ca"])
    return context


@each_pairing
def test_values_larger_than_any_buffer_cross(server_kind, client_kind, tls):
    server = master(server_kind, **tls)
    store, value = client(server.port, client_kind, **tls), random.randbytes(8 * MIB)
    store.set("k", value)
    assert store.clone().get("k") == value


@each_pairing
def test_a_wait_ends_by_its_timeout_or_by_another_client(server_kind, client_kind, tls, threads):
    server = master(server_kind, **tls)
    store = client(server.port, client_kind, **tls)
    with pytest.raises(dist.DistStoreError, match="time"):
        store.wait(["k"], SHORT)
    got = threads.submit(store.get, "k")
    server.set("k", "v")
    assert got.result() == b"v"


@pytest.mark.parametrize("kind", [Store, TORCH])
@pytest.mark.parametrize("key", ["rsa:2048", "ed25519", "ec -pkeyopt ec_paramgen_curve:P-384"])
def test_a_chain_and_its_key_may_share_a_file(kind, key, authority, tmp_path):
    usage = "extendedKeyUsage=serverAuth,clientAuth"
    tls = Authority(authority.folder, "middle", authority).issue("far", usage, key=key)
    with open(tls["tls_key"]) as secret, open(tls["tls_cert"]) as chain:
        (tmp_path / "both").write_text(secret.read() + chain.read(), newline="\r\n")
    tls["tls_cert"] = tls["tls_key"] = str(tmp_path / "both")
    ours, theirs = master(**tls), master(kind, **tls)
    assert client(ours.port, kind, **tls).add("n", 1) == client(theirs.port, **tls).add("n", 1) == 1


def test_nothing_crosses_in_the_clear(tls, threads):
    server = master(**tls)
    with socket.create_server((HOST, 0)) as relay:
        port = relay.getsockname()[1]
        call = threads.submit(lambda: client(port, **tls).compare_set("recipe", "", "saffron"))
        with relay.accept()[0] as near, bare(server.port) as far:
            heard = b""
            while data := (source := select.select([near, far], [], [])[0][0]).recv(4096):
                heard += data
                (far if source is near else near).sendall(data)
    assert call.result() == b"saffron"
    assert not any(word in heard for word in (b"recipe", b"saffron", VALIDATE))


@pytest.mark.parametrize("kind", [Store, TORCH])
def test_tls_at_one_end_only_is_named(kind, tls):
    plain, encrypted = master(kind), master(kind, **tls)
    with pytest.raises(dist.DistStoreError, match="this end uses TLS, and it does not; give both"):
        client(plain.port, **tls)
    with pytest.raises(dist.DistStoreError, match="it uses TLS, and this end does not; give both"):
        client(encrypted.port)


def test_a_server_that_hangs_up_on_tls_without_a_word_is_found_out(tls, threads):
    """As torch's does before 2.16."""
    with socket.create_server((HOST, 0)) as listener:
        attempt = threads.submit(client, listener.getsockname()[1], **tls)
        listener.accept()[0].close()
        with listener.accept()[0] as connection:
            opening = connection.recv(len(VALIDATE) + 5, socket.MSG_WAITALL)
            assert opening[:-4] == VALIDATE + b"\x0d"
            connection.sendall(opening[-4:])
            with pytest.raises(dist.DistStoreError, match="this end uses TLS, and it does not"):
                attempt.result()


@needs_tls
def test_torchs_client_learns_that_our_server_has_no_tls(store, tls, caplog):
    with pytest.raises(dist.DistStoreError, match="TLS"):
        client(store.port, dist.TCPStore, **tls)
    eventually(lambda: is_logged(store, caplog, "it uses TLS, and this end does not"))


@needs_tls
def test_a_server_with_a_pre_shared_key_is_named(tls):
    server = master(dist.TCPStore, tls_psk=os.urandom(32).hex())
    with pytest.raises(dist.DistStoreError, match="not a pre-shared key"):
        client(server.port, **tls)


@each_pairing
@pytest.mark.parametrize("flaw", ["stranger", "expired", "mail"])
def test_a_client_with_a_bad_certificate_is_told(server_kind, client_kind, flaw, flawed, tls):
    server = master(server_kind, **tls)
    told = "rejected this end's TLS certificate" if client_kind is Store else "alert"
    with pytest.raises(dist.DistStoreError, match=told):
        client(server.port, client_kind, **flawed[flaw])
    assert server.add("n", 1) == 1


@pytest.mark.parametrize(
    ("flaw", "complaint"),
    [
        ("stranger", "is not signed by a CA that this end trusts; add"),
        ("expired", "is out of date .*; renew"),
        ("mail", "is for another purpose; issue"),
        ("ca", "cannot be used .*CA:FALSE"),
    ],
)
def test_a_server_with_a_bad_certificate_is_not_trusted(flaw, complaint, flawed):
    with pytest.raises(dist.DistStoreError, match=f"its TLS certificate {complaint}"):
        master(**flawed[flaw])


def test_a_client_without_a_certificate_or_without_tls_writes_nothing(tls, caplog):
    server, context = master(**tls), context_of(tls, ssl.PROTOCOL_TLS_CLIENT)
    write = VALIDATE + b"\x01" + field(b"/k") + field(b"v")
    with bare(server.port) as plain:
        plain.sendall(write)
        eventually(lambda: is_logged(server, caplog, "this end uses TLS, and it does not"))
    with context.wrap_socket(bare(server.port)) as anonymous:
        # More than the sockets hold, so a server that had closed would fail the write.
        anonymous.sendall(write + bytes(16 * MIB))
        with pytest.raises(ssl.SSLError, match="certificate required"):
            anonymous.recv(1)
    eventually(lambda: is_logged(server, caplog, "it showed no TLS certificate"))
    assert server.num_keys() == 0


def test_tls_1_2_is_spoken_too(tls):
    server, context = master(**tls), context_of(tls, ssl.PROTOCOL_TLS_CLIENT)
    context.load_cert_chain(tls["tls_cert"], tls["tls_key"])
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with context.wrap_socket(bare(server.port)) as connection:
        connection.sendall(VALIDATE + struct.pack("<BI", 13, 7))
        assert connection.recv(4) == struct.pack("<I", 7)


def test_a_stalled_handshake_holds_up_nobody(tls):
    server = master(**tls)
    with bare(server.port), bare(server.port) as stalled:
        stalled.sendall(b"\x16\x03\x01\x02\x00\x01")
        assert client(server.port, **tls).add("n", 1) == 1


def test_a_stalled_handshake_ends_by_the_timeout_or_by_ctrl_c(tls):
    with socket.create_server((HOST, 0)) as mute:
        port = mute.getsockname()[1]
        with ends_after(0.1), pytest.raises(dist.DistNetworkError, match="no answer"):
            client(port, timeout=SHORT, **tls)
        timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
        with ends_after(0.1), pytest.raises(KeyboardInterrupt):
            (timer.start(), client(port, **tls))


def test_a_client_learns_that_its_server_has_gone(tls):
    server = master(**tls)
    store = client(server.port, **tls)
    del server
    with pytest.raises(dist.DistNetworkError, match="lost the connection"):
        store.get("k")


def test_forked_children_leave_the_parents_session_whole(tls):
    server = master(**tls)
    assert sorted(in_forks(lambda _: server.add("n", 1), range(2))) == [1, 2]
    assert server.add("n", 1) == 3


def test_a_token_is_still_asked_for(tls, monkeypatch):
    monkeypatch.setenv("RINGLET_STORE_TOKEN", "open sesame")
    server = master(**tls)
    assert client(server.port, **tls).add("n", 1) == 1
    monkeypatch.delenv("RINGLET_STORE_TOKEN")
    with pytest.raises(dist.DistStoreError, match="requires a token"):
        client(server.port, **tls)
