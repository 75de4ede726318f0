"""The feature store: what a frozen backbone makes of each sample, computed once."""

import json
import sqlite3
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np

from edge_sdk.data.examples import Examples
from edge_sdk.state.files import writing
from fedfit_core.model.blueprint import Model
from fedfit_core.model.tensors import Array
from fedfit_export.inputs.samples import Samples

_SET_UP = """
PRAGMA synchronous = OFF;
-- A forgotten photo's features must not stay behind in a free page.
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS features (
    sample INTEGER, backbone TEXT, checksum INTEGER, content BLOB, PRIMARY KEY (sample, backbone)
);
"""


class FeatureStore:
    """Only a cache: if it is damaged or cannot be written, it is deleted."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, backbone: str, samples: Sequence[int]) -> dict[int, Array]:
        """Of those samples that it has."""
        found: dict[int, Array] = {}
        query = (
            "SELECT sample, checksum, content FROM features"
            " WHERE backbone = ? AND sample IN (SELECT value FROM json_each(?))"
        )
        with self._opened() as database:
            for sample, checksum, content in database.execute(
                query, (backbone, json.dumps(samples))
            ):
                if isinstance(content, bytes) and zlib.crc32(content) == checksum:
                    found[sample] = np.frombuffer(content, np.float32)
        return found

    def write(self, backbone: str, features: Mapping[int, Array]) -> None:
        contents = ((sample, values.tobytes()) for sample, values in features.items())
        rows = ((sample, backbone, zlib.crc32(one), one) for sample, one in contents)
        with self._opened() as database:
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?, ?)", rows)

    def keep_only(self, samples: Collection[int], backbones: Collection[str]) -> None:
        if self._path.exists():
            with self._opened() as database:
                stored = database.execute("SELECT sample, backbone FROM features").fetchall()
                gone = [key for key in stored if key[0] not in samples or key[1] not in backbones]
                database.executemany("DELETE FROM features WHERE sample = ? AND backbone = ?", gone)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            database = _connect(self._path)
        except sqlite3.Error:
            self._delete()
            database = _connect(":memory:")
        try:
            with closing(database), database:
                yield database
        except sqlite3.Error:
            self._delete()

    def _delete(self) -> None:
        with writing(self._path):
            self._path.unlink(missing_ok=True)


def _connect(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path)
    try:
        database.executescript(_SET_UP)
    except sqlite3.Error:
        database.close()
        raise
    return database


class Backbone:
    """A network up to its head. It is opened only for a sample whose features are not stored.

    `folded` gives the network, and `name` is its hash.
    """

    def __init__(
        self, folded: Callable[[], Model], name: str, store: FeatureStore | None, threads: int
    ) -> None:
        self._folded, self._name, self._store, self._threads = folded, name, store, threads

    def features(self, examples: Examples) -> Array:
        """With a row for each example, of which there must be some."""
        if self._store is None or (ids := examples.ids) is None:
            return np.stack(list(map(self._compute, examples.batches(1))))
        known = self._store.read(self._name, ids)
        lacking = {sample: place for place, sample in enumerate(ids) if sample not in known}
        if lacking:
            batches = examples[np.array(list(lacking.values()))].batches(1)
            new = dict(zip(lacking, map(self._compute, batches), strict=True))
            self._store.write(self._name, new)
            known |= new
        return np.stack([known[sample] for sample in ids])

    def _compute(self, batch: Samples) -> Array:
        """Of one sample alone, as even a product's rounding can depend on its batch."""
        return np.asarray(self._read(batch)[0][0])

    @cached_property
    def _read(self) -> Callable[[Samples], list[Array]]:
        from fedfit_export.graph import open_intermediates

        folded = self._folded()
        return open_intermediates(folded, folded.blueprint.head.inputs, self._threads)
