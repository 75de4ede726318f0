"""How often each channel has been trained."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, bindparam, insert, select, update

from fedfit_coordinator.store.tables import channel_use
from fedfit_core.model.slicing import Selection
from fedfit_core.model.tensors import Widths

Counts = dict[str, NDArray[np.int64]]

_OWN = channel_use.c.federation_id == bindparam("federation")
_LOAD, _SAVE = select(channel_use.c.counts).where(_OWN), update(channel_use).where(_OWN)


def load(connection: Connection, federation_id: int, full: Widths) -> Counts:
    stored = connection.scalar(_LOAD, {"federation": federation_id}) or bytes(
        8 * sum(full.values())
    )
    parts = np.split(np.frombuffer(stored, "<i8").copy(), np.cumsum(list(full.values()), dtype=int))
    return dict(zip(full, parts[:-1], strict=True))


def counted_on(counts: Counts, selections: Iterable[Selection]) -> Counts:
    for selection in selections:
        for group, kept in selection.items():
            counts[group][slice(kept) if isinstance(kept, int) else list(kept)] += 1
    return counts


def save(connection: Connection, federation_id: int, counts: Counts) -> None:
    stored = b"".join(part.tobytes() for part in counts.values())
    if not connection.execute(_SAVE, {"federation": federation_id, "counts": stored}).rowcount:
        connection.execute(insert(channel_use).values(federation_id=federation_id, counts=stored))
