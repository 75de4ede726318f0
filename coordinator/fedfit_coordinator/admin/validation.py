"""Keep an admin's validation set, and score versions on it at every size."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from sqlalchemy import Connection

from fedfit_coordinator.rounds.downloads import LatestVersions, require_whole_model
from fedfit_coordinator.store import audit, federations, validation, versions
from fedfit_coordinator.store.audit import Actor
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.federations import Federation
from fedfit_coordinator.store.versions import Version
from fedfit_core.formats.validation_set import ValidationSet
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.support.errors import Refusal, RefusedError
from fedfit_export import Predictor

_PART_BYTES = 2**20
_PIXELS_A_BATCH = 16 * 32 * 32

# Past this, another replica may score the version too, which only wastes its time.
_CLAIM_SECONDS = 120


class _Abandoned(Exception):
    """The coordinator is stopping, or the set has been replaced."""


class Validation:
    def __init__(
        self, database: Database, clock: Callable[[], float], latest: LatestVersions
    ) -> None:
        self._database, self._clock, self._latest = database, clock, latest
        self._last_federation = 0

    def replace_set(self, by: Actor, name: str, body: bytes | None) -> None:
        with self._database.read() as connection:
            federation = federations.named(connection, name)
        parts = []
        if body is not None:
            require_whole_model(federation.spec)
            spec = federation.spec
            given = ValidationSet.decode(body, spec.blueprint.image.shape, len(spec.classes))
            # Stored by number, which a change of the classes leaves as it is.
            whole = given._replace(labels=np.array(spec.class_index.numbers)[given.labels])
            size = max(1, _PART_BYTES // math.prod(whole.images.shape[1:]))
            parts = list(_split(whole, size))
        with self._database.write() as connection:
            if _identity(federations.named(connection, name, lock=True)) != _identity(federation):
                raise RefusedError(Refusal.CONFLICT, f"{name!r} has changed meanwhile")
            validation.replace(connection, federation.id, parts)
            images = sum(len(part.labels) for part in parts)
            audit.record(connection, by, self._clock(), "validation set", name, images=images)

    def score_next(self, should_stop: Callable[[], bool] = lambda: False) -> bool:
        """False if no version waits."""
        with self._database.read() as connection:
            if not validation.next_to_score(connection, self._clock(), self._last_federation):
                return False
        if claim := self._claim():
            federation, version, part_ids = claim
            try:
                result = {"scores": list(self._scores(federation, version, part_ids, should_stop))}
            except _Abandoned:
                result = {}
            with self._database.write() as connection:
                now = federations.get(connection, federation.id, lock=True)
                is_same = _identity(now) == _identity(federation)
                if is_same and validation.part_ids(connection, federation.id) == part_ids:
                    versions.change(connection, version, scoring_until=None, **result)
        return True

    def _claim(self) -> tuple[Federation, Version, list[int]] | None:
        with self._database.write(durable=False) as connection:
            now, after = self._clock(), self._last_federation
            if not (found := validation.next_to_score(connection, now, after)):
                return None
            federation = federations.get(connection, found[0], lock=True)
            if validation.next_to_score(connection, now, after) != found:
                return None
            self._last_federation = federation.id
            version = versions.get(connection, *found)
            versions.change(connection, version, scoring_until=now + _CLAIM_SECONDS)
            return federation, version, validation.part_ids(connection, federation.id)

    def _scores(
        self,
        federation: Federation,
        version: Version,
        part_ids: list[int],
        should_stop: Callable[[], bool],
    ) -> Iterator[float]:
        with self._database.read() as connection:
            if not versions.get(connection, federation.id, version.number).kept:
                raise _Abandoned
            slicer = self._latest.slicer(connection, federation, version)
        height, width, _ = federation.spec.blueprint.image.shape
        batch_size = max(1, _PIXELS_A_BATCH // (height * width))
        numbers = np.array(slicer.federation.spec.class_index.numbers)
        for rung in range(len(federation.spec.ladder)):
            predictor, right = Predictor(slicer.onnx(rung)), []
            for part_id in part_ids:
                for images, labels in _split(self._part(federation.spec, part_id), batch_size):
                    if should_stop():
                        raise _Abandoned
                    answers = predictor.probabilities(images).argmax(axis=1)
                    right.append(numbers[answers] == labels)
            if right:
                yield float(np.concatenate(right).mean())

    def _part(self, spec: FederationSpec, part_id: int) -> ValidationSet:
        with self._database.read() as connection:
            if (payload := validation.load_part(connection, part_id)) is None:
                raise _Abandoned
        return _scored_part(spec, payload)


def follow_classes(connection: Connection, federation: Federation) -> None:
    """A removed class's images stay, but no longer count. Scores with them would not compare."""
    before = validation.count_images(connection, federation.id)
    for part_id in validation.part_ids(connection, federation.id):
        part = _scored_part(federation.spec, validation.load_part(connection, part_id) or b"")
        validation.set_count(connection, part_id, len(part.labels))
    if validation.count_images(connection, federation.id) != before:
        validation.forget_scores(connection, federation.id)


def _identity(federation: Federation) -> tuple[int, str]:
    return federation.id, federation.spec.roster_id


def _scored_part(spec: FederationSpec, data: bytes) -> ValidationSet:
    classes = spec.class_index
    images, labels = ValidationSet.decode(data, spec.blueprint.image.shape, len(classes.roster))
    counts = np.isin(labels, classes.numbers)
    return ValidationSet(images[counts], labels[counts])


def _split(whole: ValidationSet, size: int) -> Iterator[ValidationSet]:
    for start in range(0, len(whole.labels), size):
        yield ValidationSet(whole.images[start : start + size], whole.labels[start : start + size])
