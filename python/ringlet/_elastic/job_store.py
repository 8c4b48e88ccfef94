"""What an elastic job keeps in its launcher's store. Survivors need none of it.

The store may be gone, or come back empty, so every method may raise OSError and the next call
connects anew. It needs no torch, as `ringlet run` reads it too. What is believed is signed. A
handle is only dialled, and proves itself then.
"""

import dataclasses
import hmac
import json
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ringlet._core import StoreClient, StoreServer, StoreTls
from ringlet._elastic.quorum import Member, View
from ringlet._launchers import Launch
from ringlet._secret import sign
from ringlet._store import hosting

_T = TypeVar("_T")

_ANSWER_TIME = 2.0


class Outcome(NamedTuple):
    """How the job ended, in the view `view` of these `seats`."""

    view: str
    seats: list[int]
    error: str | None


class Leader(NamedTuple):
    """Rank 0 of the newest view."""

    number: int
    handle: str


def read(client: StoreClient, key: str) -> str:
    """Empty if there is no value yet. It does not wait for one."""
    return client.compare_set(key, "", "").decode()


class JobStore:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._tls = launch, StoreTls()
        self._client: StoreClient | None = None
        self._earlier_outcome: str | None = None
        self.identity = ""
        self._is_to_serve = launch.rank == 0 and not hosting.agent_serves(launch.host, launch.port)
        self.server: StoreServer | None = None
        self._serve()

    def _serve(self) -> None:
        """It is tried again while no store answers, since this host's name may not resolve yet."""
        if self._is_to_serve and self.server is None:
            self.server = hosting.serve_if_vacant(self._launch.host, self._launch.port, self._tls)

    def close(self) -> None:
        self._is_to_serve, self._client, self.server = False, None, None

    def _with(self, call: Callable[[StoreClient], _T]) -> _T:
        try:
            return call(self._client or self._connect())
        except OSError:
            self._client = None
            self._serve()
            raise

    def _connect(self) -> StoreClient:
        host, port, job = self._launch.host, self._launch.port, self._launch.job or ""
        client = StoreClient(host, port, _ANSWER_TIME, tls=self._tls, retry=False)
        client = client.clone(f"ringlet.elastic/{job}/")
        self.identity = client.compare_set("identity", "", secrets.token_hex(8)).decode()
        if self._earlier_outcome is None:
            self._earlier_outcome = read(client, "outcome")
        self._client = client
        return client

    def _read(self, key: str) -> str:
        return self._with(lambda client: read(client, key))

    def _sign(self, key: str, value: object) -> str:
        """Call it while connected: it holds for one key of one store."""
        text = json.dumps(value)
        return f"{sign('record', self.identity, key, text)} {text}"

    def _verify(self, key: str, signed: str) -> Any:
        """None unless a holder of this process's secret wrote it."""
        signature, _, text = signed.partition(" ")
        expected = sign("record", self.identity, key, text)
        return (
            json.loads(text) if hmac.compare_digest(signature.encode(), expected.encode()) else None
        )

    def outcome(self) -> Outcome | None:
        """One that was there at the first look is an earlier job's."""
        text = self._read("outcome")
        fields = self._verify("outcome", text)
        return Outcome(*fields) if fields and text != self._earlier_outcome else None

    def end(self, outcome: Outcome) -> None:
        self._with(lambda client: client.set("outcome", self._sign("outcome", outcome)))
        self.outcome()  # a round trip, since this process may be about to exit

    def has_other_users(self) -> bool:
        """Whether the store has keys that are not an elastic job's, as a plain group's are."""
        return self._with(lambda client: client.num_keys() > len(client.list_keys()))

    def leader(self) -> Leader | None:
        text = self._read("leader")
        return Leader(*json.loads(text)) if text else None

    def publish(self, view: View) -> None:
        """Names the view's leader, unless a newer one's is there."""

        def publish(client: StoreClient) -> None:
            old, new = read(client, "leader"), json.dumps((view.number, view.members[0].handle))
            is_newer = not old or Leader(*json.loads(old)).number < view.number
            if is_newer:
                self.record(view)
                client.compare_set("leader", old, new)

        self._with(publish)

    def record(self, view: View) -> None:
        def record(client: StoreClient) -> None:
            old, new = read(client, "view"), self._sign("view", dataclasses.astuple(view))
            while old != new and (self._verify("view", old) or [0])[0] <= view.number:
                old = client.compare_set("view", old, new).decode()

        self._with(record)

    def newest_view(self) -> View | None:
        if not (fields := self._verify("view", self._read("view"))):
            return None
        number, name, witness, members = fields
        return View(number, name, witness, tuple(Member(*member) for member in members))

    def break_tie(self, view: View, member: Member) -> Member | None:
        key = f"tie/{view.id}"
        named = self._with(lambda client: client.compare_set(key, "", self._sign(key, member)))
        fields = self._verify(key, named.decode())
        return Member(*fields) if fields and self.identity == view.witness else None

    def note_other_secret(self) -> None:
        self._with(lambda client: client.compare_set("other secret", "", "seen"))

    def has_seen_other_secret(self) -> bool:
        return bool(self._read("other secret"))

    def convener(self) -> str:
        """The handle of the process that gathers the others while no job runs."""
        return self._read("convener")

    def replace_convener(self, old: str, new: str) -> None:
        self._with(lambda client: client.compare_set("convener", old, new))
