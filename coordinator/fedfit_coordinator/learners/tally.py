"""Follow a federation's batches in memory, so that a change costs the same in any fleet.

It is only a cache. If it cannot follow, as after another replica's work, it reads all again.
"""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import Connection

from fedfit_coordinator.methods.screening import Holding, Holdings
from fedfit_coordinator.methods.solving import Totals
from fedfit_coordinator.store import batches
from fedfit_coordinator.store.batches import Stored
from fedfit_core.messages.federation import FederationSpec

# With fewer batches, reading them takes less time than solving does.
_WORTH_KEEPING = 256
_MOST_FEDERATIONS = 4


class Tally:
    def __init__(self) -> None:
        self._totals, self._counted = Totals(), set[Stored]()
        self._holdings: dict[int, tuple[Holdings, set[Stored]]] = {}

    def totals(
        self, connection: Connection, spec: FederationSpec, counted: Collection[Stored]
    ) -> Totals:
        try:
            for _, gone in batches.read(connection, self._counted.difference(counted)):
                self._totals.add(gone.joined(spec), -1)
        except LookupError:
            self._totals, self._counted = Totals(), set()
        for _, new in batches.read(connection, set(counted) - self._counted):
            self._totals.add(new.joined(spec))
        self._counted = set(counted)
        return self._totals

    def contradictions(
        self, connection: Connection, candidates: Collection[Stored], clip: float, full_rung: int
    ) -> dict[int, int]:
        """By id, each with the class that it looks like.

        The full CNN judges best. A device that lacks it is judged at one that all have run.
        """
        owned = [one for one in candidates if one.device_id is not None]
        rungs = sorted(
            {max(full_rung, extreme(one.rung for one in owned)) for extreme in (min, max) if owned}
        )
        self._holdings = {rung: self._followed(connection, owned, rung) for rung in rungs}
        found = {rung: own.contradictions(clip) for rung, (own, _) in self._holdings.items()}
        verdicts = {
            one.id: found[rungs[one.rung > rungs[0]]].get(Holding(one.device_id or 0, one.label))
            for one in owned
        }
        return {id_: rival for id_, rival in verdicts.items() if rival is not None}

    def _followed(
        self, connection: Connection, owned: list[Stored], rung: int
    ) -> tuple[Holdings, set[Stored]]:
        wanted = {one for one in owned if one.rung <= rung}
        holdings, held = self._holdings.get(rung) or (Holdings(rung), set())
        try:
            for rows, gone in batches.read(connection, held - wanted):
                holdings.add([one.device_id or 0 for one in rows], gone, -1)
        except LookupError:
            holdings, held = Holdings(rung), set()
        for rows, new in batches.read(connection, wanted - held):
            holdings.add([one.device_id or 0 for one in rows], new)
        return holdings, wanted

    @property
    def is_worth_keeping(self) -> bool:
        return len(self._counted) >= _WORTH_KEEPING


class Tallies:
    def __init__(self) -> None:
        self._held, self._turns = dict[str, Tally](), dict[str, threading.Lock]()

    @contextmanager
    def of(self, public_id: str) -> Iterator[Tally]:
        """For one thread at a time. One that fails halfway is not kept."""
        with self._turns.setdefault(public_id, threading.Lock()):
            yield (tally := self._held.pop(public_id, None) or Tally())
            if tally.is_worth_keeping:
                self._held[public_id] = tally
            for oldest in list(self._held)[:-_MOST_FEDERATIONS]:
                with suppress(KeyError):
                    del self._held[oldest]
