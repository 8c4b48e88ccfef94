"""The examination of a launched job. Ranks exchange findings through the launcher's store, which
works where ringlet's own connections do not."""

import contextlib
import itertools
import json
import os
import socket
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from ringlet._core import name_ranks
from ringlet._doctor import reach, self_test
from ringlet._doctor.facts import Findings, choose_address

_TIMEOUT = timedelta(minutes=2)
_ADVICE = (
    "check the network and any firewall, or choose an interface with RINGLET_SOCKET_IFNAME and "
    "ports with RINGLET_PORT_RANGE"
)


class Job:
    """This rank's place in the job. All ranks call the same methods in the same order."""

    def __init__(self) -> None:
        store, self.rank, self._size = next(rendezvous("env://", timeout=_TIMEOUT))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = PrefixStore(f"ringlet doctor/{attempt}", store)
        self._steps = itertools.count()

    def examine(self, own: Findings) -> Findings:
        """Rank 0's facts, how each host differs from them, and every rank's complaints."""
        hosts = self._find_hosts()
        if len(hosts) > 1 and self._all_are_well(own):
            self._try_pairs(own, hosts)
        if self._all_are_well(own):
            with own.trying("self-test"):
                self_test.run({"store": self._store, "rank": self.rank, "world_size": self._size})
        everyone = [Findings(**fields) for fields in self._exchange(vars(own))]
        merged = _merge(everyone, hosts)
        if not merged.problems:
            merged.facts["self-test"] = f"{self._size} ranks passed"
        return merged

    def leave(self) -> None:
        """torchrun ends all ranks when one fails, so none may go before rank 0 has printed."""
        # The store may be rank 0's, and go with it.
        with contextlib.suppress(RuntimeError, TimeoutError):
            self._exchange(None)

    def _exchange(self, value: object) -> list[Any]:
        step = next(self._steps)
        keys = [f"{step}/{rank}" for rank in range(self._size)]
        self._store.set(keys[self.rank], json.dumps(value))
        try:
            return [json.loads(text) for text in self._store.multi_get(keys)]
        except RuntimeError:
            absent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            raise TimeoutError(f"no word from {name_ranks(absent)}") from None

    def _all_are_well(self, own: Findings) -> bool:
        return not any(self._exchange(bool(own.problems)))

    def _find_hosts(self) -> dict[int, str]:
        """Each host's name, by its first rank. Containers on one machine count as hosts."""
        network = os.stat("/proc/self/ns/net").st_ino
        ranks: dict[tuple[Any, ...], list[int]] = {}
        place = [socket.gethostname(), network, os.environ.get("GROUP_RANK")]
        for rank, theirs in enumerate(self._exchange(place)):
            ranks.setdefault(tuple(theirs), []).append(rank)
        return {group[0]: f"{key[0]} ({name_ranks(group)})" for key, group in ranks.items()}

    def _try_pairs(self, own: Findings, hosts: dict[int, str]) -> None:
        addresses = self._exchange(choose_address(own, []))
        others = [first for first in hosts if first != self.rank]
        with contextlib.ExitStack() as stack:
            listener = None
            if self.rank in hosts:
                with own.trying("listening"):
                    ip = choose_address(own, [addresses[first] for first in others])
                    listener = stack.enter_context(reach.answering(ip))
            offered = self._exchange(listener)
            if self.rank in hosts:
                listeners = {hosts[r]: reach.Listener(*offered[r]) for r in others if offered[r]}
                for host, why in reach.call_all(listeners).items():
                    pair = f"{hosts[self.rank]} cannot reach {host} at {listeners[host]}"
                    own.problems.append(f"{pair}: {why}; {_ADVICE}")
            self._exchange(None)


def _merge(everyone: list[Findings], hosts: dict[int, str]) -> Findings:
    common = everyone[0].facts
    merged = Findings(dict(common))
    for first, host in hosts.items():
        facts = everyone[first].facts.items()
        differences = [f"{name}: {text}" for name, text in facts if common.get(name) != text]
        merged.facts[host] = "; ".join(differences) or "as above"
    merged.warnings = _by_text([found.warnings for found in everyone])
    merged.problems = _by_text([found.problems for found in everyone])
    return merged


def _by_text(complaints: list[list[str]]) -> list[str]:
    """Each complaint once, with the ranks that made it."""
    ranks: dict[str, list[int]] = {}
    for rank, texts in enumerate(complaints):
        for text in texts:
            ranks.setdefault(text, []).append(rank)
    return [f"{name_ranks(who)}: {text}" for text, who in ranks.items()]
