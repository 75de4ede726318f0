"""Measurements kept between runs, under the conditions in which they were taken."""

import hashlib
import json
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from pydantic import BaseModel

from edge_sdk.files import write_atomically
from edge_sdk.sizing.costs import ServingPlan, TrainingCost
from fedfit_core.federation import FederationSpec
from fedfit_core.protocol import DeviceProfile

_LIFETIME_SECONDS = 7 * 86_400

# A laptop goes back and forth between mains and battery.
_CONDITIONS_KEPT = 4


class Measurements(BaseModel):
    taken_at: float
    training: dict[int, TrainingCost] = {}
    personalising_bytes: dict[int, int] = {}
    serving: ServingPlan | None = None
    paces: list[float] = []
    """How much longer the last real rounds' steps took than the rehearsed ones."""
    missed_deadlines: int = 0
    training_ceiling: int = 0
    serving_ceiling: int = 0
    """The largest rungs still allowed, after a larger one failed."""


class _File(BaseModel):
    by_conditions: dict[str, Measurements] = {}


def conditions_of(spec: FederationSpec, profile: DeviceProfile, threads: int) -> str:
    """Changes with anything that makes old measurements wrong."""
    on_battery = profile.battery is not None and profile.battery.plugged_in is False
    hardware = [profile.board, profile.cpu, profile.cores, profile.memory_bytes]
    facts = [spec.model_dump_json(), hardware, threads, on_battery, profile.throttling]
    return hashlib.sha256(json.dumps([facts, library_versions()]).encode()).hexdigest()[:16]


@cache
def library_versions() -> dict[str, str]:
    versions = {}
    for name in ("fedfit", "numpy", "onnxruntime", "torch"):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


class MeasurementCache:
    """Only a cache: a file that cannot be read means measuring again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = _File.model_validate_json(path.read_bytes())
        except (OSError, ValueError):
            self._file = _File()

    def under(self, conditions: str) -> Measurements:
        kept = self._file.by_conditions
        found = kept.pop(conditions, None)
        # abs(), because a Pi's clock jumps when it first reaches a time server.
        if found is None or abs(time.time() - found.taken_at) > _LIFETIME_SECONDS:
            found = Measurements(taken_at=time.time())
        kept[conditions] = found
        while len(kept) > _CONDITIONS_KEPT:
            del kept[next(iter(kept))]
        return found

    def save(self) -> None:
        write_atomically(self._path, self._file.model_dump_json().encode())
