"""Under a secret, a job believes nothing that a stranger leaves in its store."""

import contextlib
import dataclasses

import pytest

from ringlet import _core
from ringlet._elastic.job_store import JobStore, Outcome
from ringlet._elastic.quorum import Member, View
from ringlet._launchers import find_launch
from ringlet._torch.handles import HandleServer, OtherSecretError

SECRET = "known to every rank"


@pytest.mark.parametrize("writer", [SECRET, "known to a stranger"])
def test_an_outcome_a_view_and_a_tie_count_only_if_signed(monkeypatch, writer):
    with contextlib.closing(_core.StoreServer("127.0.0.1", 0)) as server:
        launch = {
            "RANK": 1,
            "WORLD_SIZE": 2,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": server.port,
        }
        for name, value in (launch | {"RINGLET_SECRET": writer}).items():
            monkeypatch.setenv(name, str(value))
        ours, theirs = JobStore(find_launch()), JobStore(find_launch())
        assert ours.outcome() is None
        members = Member(0, "a"), Member(1, "b")
        view, outcome = View(1, "v", ours.identity, members), Outcome("v", [0], None)
        theirs.record(view)
        theirs.break_tie(view, members[0])
        theirs.end(outcome)

        monkeypatch.setenv("RINGLET_SECRET", SECRET)
        found = ours.outcome(), ours.newest_view(), ours.break_tie(view, members[1])
        assert found == ((outcome, view, members[0]) if writer == SECRET else (None,) * 3)


def test_a_handle_with_another_address_opens_nothing(monkeypatch):
    monkeypatch.setenv("RINGLET_SECRET", SECRET)
    with contextlib.closing(HandleServer("127.0.0.1")) as server:
        server.handle.connect(30)
        # It still leads to the server, as an address that relays would.
        with pytest.raises(OtherSecretError):
            dataclasses.replace(server.handle, host="localhost").connect(30)
