from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from ports import vacant_port
from ringlet import Store
from store import support
from store.certificates import Authority


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch):
    for name in ("RINGLET_STORE_TOKEN", "RINGLET_STORE_MAX_BYTES"):
        monkeypatch.delenv(name, raising=False)
    for name in ("CERT", "KEY", "CA", "PSK", "PSK_FILE", "REQUIRE"):
        monkeypatch.delenv(f"TORCH_TCPSTORE_TLS_{name}", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def store():
    """Our client, on our server."""
    return support.master()


@pytest.fixture(params=[Store, dist.TCPStore], ids=["our-server", "torch-server"])
def on_either(request):
    """Our client, on each server."""
    server = support.master(request.param)
    yield support.client(server.port)
    del server


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"), "ca")


@pytest.fixture(scope="session")
def tls(authority):
    """The arguments that turn TLS on."""
    return authority.issue("rank")


@pytest.fixture
def tls_variables(tls, monkeypatch):
    for name, path in {**tls, "tls_require": "1"}.items():
        monkeypatch.setenv(f"TORCH_TCPSTORE_{name.upper()}", path)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def port():
    return vacant_port()
