"""The `tls_` arguments and variables, and all that heeds them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ringlet
from store.support import HOST, LONG, client, in_forks, master, server_process
from versions import needs_tls

VARIABLE = "TORCH_TCPSTORE_TLS_"
SECRET = "0123456789abcdef" * 4


def refusal(**arguments):
    with pytest.raises(ValueError, match=r"tls_|TLS") as caught:
        master(**arguments)
    return str(caught.value)


@pytest.mark.parametrize("name", ["tls_psk", "tls_psk_file"])
def test_a_pre_shared_key_is_refused_by_name(name, tls, monkeypatch):
    messages = {name: refusal(**{name: SECRET})}
    assert refusal(**tls, **{name: SECRET}) == messages[name]
    monkeypatch.setenv(variable := f"TORCH_TCPSTORE_{name.upper()}", SECRET)
    messages[variable] = refusal()
    for setting, message in messages.items():
        assert message.startswith(f"{setting} asks for TLS with a pre-shared key")
        assert SECRET not in message


def test_all_three_files_are_needed(tls, monkeypatch):
    assert refusal(tls_cert=tls["tls_cert"], tls_key="").endswith("set tls_key and tls_ca too")
    monkeypatch.setenv(f"{VARIABLE}CA", tls["tls_ca"])
    assert refusal().endswith(f"set {VARIABLE}CERT and {VARIABLE}KEY too")


@pytest.mark.usefixtures("tls_variables")
def test_any_argument_replaces_all_the_variables(monkeypatch):
    assert refusal(tls_cert="").startswith(f"{VARIABLE}REQUIRE is 1, but TLS is off")
    monkeypatch.setenv(f"{VARIABLE}REQUIRE", "yes")
    assert refusal().endswith("must be 0 or 1")
    monkeypatch.setenv(f"{VARIABLE}REQUIRE", "0")
    plain = master(tls_cert="")
    with pytest.raises(dist.DistStoreError, match="this end uses TLS, and it does not"):
        client(plain.port)


def test_a_bad_file_is_named_and_no_key_is_shown(authority, tls):
    folder, key = authority.folder, Path(tls["tls_key"]).read_text()
    authority.openssl("pkey -in rank.key -aes128 -passout pass:sesame -out locked.key")
    authority.issue("wide", key="ec -pkeyopt ec_paramgen_curve:P-521")
    (folder / "one-line.key").write_text(key.replace("\n", " "))
    os.mkfifo(folder / "pipe")
    for name, value, complaint in [
        ("tls_ca", folder / "absent", "cannot be read: No such file"),
        ("tls_ca", folder / "pipe", "is not a regular file"),
        ("tls_ca", tls["tls_key"], "holds no PEM certificate"),
        ("tls_cert", folder / "one-line.key", "holds no PEM certificate"),
        ("tls_key", key, "cannot be read"),
        ("tls_key", folder / "one-line.key", "holds no unencrypted PEM private key"),
        ("tls_key", folder / "locked.key", "holds no unencrypted PEM private key"),
        ("tls_key", folder / "ca.key", "is not the key of the first certificate in tls_cert"),
        ("tls_key", folder / "wide.key", "holds a key that cannot be used; use ECDSA P-256"),
    ]:
        message = refusal(**{**tls, name: str(value)})
        assert message.startswith(f"the file that {name} names {complaint}")
        assert key.splitlines()[2] not in message


def test_a_client_keeps_what_it_has_read(tls, tmp_path, monkeypatch):
    server = master(**{name: shutil.copy(path, tmp_path) for name, path in tls.items()})
    shutil.rmtree(tmp_path)
    monkeypatch.setenv(f"{VARIABLE}PSK", SECRET)
    assert server.clone().add("n", 1) == 1


def test_masters_share_a_server_only_with_the_same_settings(authority, tls):
    first, shared = master(multi_tenant=True, **tls), {"is_master": True, "multi_tenant": True}
    assert client(first.port, **shared, **tls)._server is first._server
    for other in ({}, authority.issue("second")):
        with pytest.raises(ValueError, match="with other TLS settings"):
            client(first.port, **shared, **other)


def sum_by_url(rank, port):
    dist.init_process_group("ringlet", f"ringlet://{HOST}:{port}", LONG, 2, rank)
    dist.all_reduce(total := torch.ones(1))
    dist.destroy_process_group()
    return total.item()


def sum_by_connect(rank, port):
    comm = ringlet.connect(rank=rank, size=2, address=f"{HOST}:{port}", timeout=LONG)
    comm.all_reduce(total := np.ones(1))
    return total.item()


def sum_by_run_elastic(rank, port):
    """Its members also meet through their private stores, which have no TLS."""

    def train(run):
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR=HOST, MASTER_PORT=str(port))
    return ringlet.run_elastic(train)


@pytest.mark.usefixtures("tls_variables")
@pytest.mark.parametrize("job", [sum_by_url, sum_by_connect, sum_by_run_elastic])
@pytest.mark.parametrize("launchers_store", [None, pytest.param(dist.TCPStore, marks=needs_tls)])
def test_every_way_in_heeds_the_variables(job, launchers_store, port):
    server = launchers_store and master(launchers_store)
    assert in_forks(lambda rank: job(rank, server.port if server else port), range(2)) == [2, 2]


@needs_tls
@pytest.mark.usefixtures("tls_variables")
def test_torchruns_handler_gives_its_workers_a_store_with_tls():
    from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

    params = RendezvousParameters("ringlet", f"{HOST}:0", "job", 1, 1, local_addr=HOST)
    agent = registry.get_rendezvous_handler(params)
    port = agent.next_rendezvous().bootstrap_store_info.master_port
    assert client(port, dist.TCPStore).add("n", 1) == 1
    assert agent.shutdown()


@pytest.mark.usefixtures("tls_variables")
def test_the_commands_heed_the_variables(tmp_path):
    (script := tmp_path / "script.py").touch()
    command = [sys.executable, "-m", "ringlet", "run", script]
    with server_process() as server:
        assert client(server.port).add("n", 1) == 1
        env = {name: text for name, text in os.environ.items() if not name.startswith(VARIABLE)}
        env.update(RANK="1", WORLD_SIZE="2", MASTER_ADDR=HOST, MASTER_PORT=str(server.port))
        assert subprocess.run(command, env=os.environ | env).returncode == 0
        plain = subprocess.run(command, env=env, capture_output=True, text=True)
    assert plain.returncode == 2
    assert plain.stderr.startswith(f"ringlet run: the store at {HOST}:{server.port}: it uses TLS")
