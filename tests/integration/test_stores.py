"""Groups form through any of torch's stores, again and again."""

import fcntl
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import run_processes


class FolderStore(dist.Store):
    """A store in Python, with no more than `dist.Store` requires."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def _path(self, key):
        return self.folder / key.encode().hex()

    def _update(self, key, change):
        with open(self.folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            path, draft = self._path(key), self.folder / "draft"
            draft.write_bytes(value := change(path.read_bytes() if path.exists() else b""))
            draft.rename(path)
        return value

    def set(self, key, value):
        self._update(key, lambda _: value.encode() if isinstance(value, str) else value)

    def get(self, key):
        self.wait([key])
        return self._path(key).read_bytes()

    def add(self, key, amount):
        return int(self._update(key, lambda old: b"%d" % (int(old or 0) + amount)))

    def compare_set(self, key, expected, desired):
        return self._update(key, lambda old: desired if old == expected else old)

    def check(self, keys):
        return all(self._path(key).exists() for key in keys)

    def wait(self, keys, timeout=timedelta(seconds=60)):
        deadline = time.monotonic() + timeout.total_seconds()
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"timed out waiting for {keys}")
            time.sleep(0.005)


@pytest.mark.parametrize("kind", ["TCPStore", "FileStore", "PrefixStore", "subclass"])
def test_groups_form_twice_through_one_store(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("RINGLET_SOCKET_IFNAME", "lo")

    def make_store(rank):
        if kind == "subclass":
            return FolderStore(tmp_path)
        if kind == "FileStore":
            return dist.FileStore(str(tmp_path / "store"), -1)
        # Left to itself, a TCPStore would listen on every interface.
        server = {"is_master": True, "master_listen_fd": listener.fileno()} if rank == 0 else {}
        store = dist.TCPStore(*listener.getsockname(), wait_for_workers=False, **server)
        return dist.PrefixStore("job", store) if kind == "PrefixStore" else store

    def main(rank):
        store = make_store(rank)
        for _ in range(2):
            dist.init_process_group("ringlet", store=store, rank=rank, world_size=3)
            # Another transport makes this one meet through the store too.
            for group in (dist.new_group(pg_options=ringlet.Options(transport="tcp")), None):
                dist.all_reduce(tensor := torch.tensor([rank + 1]), group=group)
                assert tensor.item() == 6
            dist.destroy_process_group()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        run_processes(3, main)
