"""Keep an admin's validation set, and score versions on it at every size."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from sqlalchemy import Connection

from fedfit_coordinator.rounds.downloads import LatestVersions, require_whole_model, teacher_reader
from fedfit_coordinator.store import federations, validation, versions
from fedfit_coordinator.store.operations import Actor, Operations, audit
from fedfit_coordinator.store.records import Federation, Version
from fedfit_coordinator.store.validation import Cells
from fedfit_core.formats.validation_set import ValidationSet
from fedfit_core.messages.admin import ClassAccuracy, Confusion
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.model.tensors import Array
from fedfit_core.support.errors import Refusal, RefusedError
from fedfit_export import Predictor
from fedfit_export.inputs import modality_of
from fedfit_export.inputs.samples import Samples
from fedfit_export.metadata import TeacherFeatures
from fedfit_export.teacher import StagedTeacher

_PART_BYTES = 2**20
_PIXELS_A_BATCH = 16 * 32 * 32
_MOST_REMEMBERED = 20_000

# Past this, another replica may score the version too, which only wastes its time.
_CLAIM_SECONDS = 120


class _Abandoned(Exception):
    """The coordinator is stopping, or the set has been replaced."""


@dataclass
class Validation(Operations):
    _latest: LatestVersions
    _last_federation: int = 0
    _features: dict[tuple[object, ...], Array] = field(default_factory=dict)
    """The teacher's, which are the same in every version and slow to make."""

    def replace_set(self, by: Actor, name: str, body: bytes | None) -> None:
        with self._database.read() as connection:
            federation = federations.named(connection, name)
        parts = []
        if body is not None:
            require_whole_model(federation.spec)
            spec = federation.spec
            image = spec.blueprint.image
            given = ValidationSet.decode(body, image.shape, len(spec.classes), image.dtype)
            # Stored by number, which a change of the classes leaves as it is.
            whole = given._replace(labels=np.array(spec.class_index.numbers)[given.labels])
            size = max(1, _PART_BYTES // math.prod(whole.images.shape[1:]))
            parts = list(_split(whole, size))
        with self._changing(name) as (connection, locked, now):
            if _identity(locked) != _identity(federation):
                raise RefusedError(Refusal.CONFLICT, f"{name!r} has changed meanwhile")
            validation.replace(connection, federation.id, parts)
            images = sum(len(part.labels) for part in parts)
            audit(connection, by, now, "validation set", name, images=images)

    def confusion(self, name: str, number: int | None, rung: int | None) -> Confusion:
        """By default of the latest version that has been scored, at its most accurate size."""
        with self._reading(name) as (connection, federation):
            found = validation.confusions(connection, federation.id, number)
        if not (found and found[1]):
            which = "version" if number is None else f"version {number}"
            message = f"{name!r} has no recent {which} that was scored on a validation set"
            raise RefusedError(Refusal.NOT_FOUND, message)
        number, by_rung = found
        rung = int(np.argmax(list(map(_accuracy, by_rung)))) if rung is None else rung
        federations.check_rung(federation, rung)
        return Confusion(
            version=number, rung=rung, classes=_by_class(federation.spec, by_rung[rung])
        )

    def score_next(self, should_stop: Callable[[], bool] = lambda: False) -> bool:
        """False if no version waits."""
        with self._database.read() as connection:
            if not validation.next_to_score(connection, self._clock(), self._last_federation):
                return False
        if claim := self._claim():
            federation, version, part_ids = claim
            result: dict[str, object]
            try:
                cells = list(self._confusions(federation, version, part_ids, should_stop))
                result = {"scores": list(map(_accuracy, cells)), "confusion": cells}
            except _Abandoned:
                result = {}
            with self._database.write() as connection:
                now = federations.get(connection, federation.id, lock=True)
                is_same = _identity(now) == _identity(federation)
                if is_same and validation.part_ids(connection, federation.id) == part_ids:
                    versions.change(connection, version, scoring_until=None, **result)
                    validation.drop_old_confusions(connection, federation.id, version.number)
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

    def _confusions(
        self,
        federation: Federation,
        version: Version,
        part_ids: list[int],
        should_stop: Callable[[], bool],
    ) -> Iterator[Cells]:
        with self._database.read() as connection:
            if not versions.get(connection, federation.id, version.number).kept:
                raise _Abandoned
            slicer = self._latest.slicer(connection, federation, version)
        height, width, _ = federation.spec.blueprint.image.shape
        batch_size = max(1, _PIXELS_A_BATCH // (height * width))
        numbers = np.array(slicer.federation.spec.class_index.numbers)
        for rung in range(len(federation.spec.ladder)):
            predictor, pairs = Predictor(slicer.onnx(rung)), Counter[tuple[int, int]]()
            predictor.teacher = self._teacher(slicer.federation, rung)
            for part_id in part_ids:
                for images, labels in _split(self._part(federation.spec, part_id), batch_size):
                    if should_stop():
                        raise _Abandoned
                    answers = predictor.probabilities(images).argmax(axis=1)
                    pairs.update(zip(labels.tolist(), numbers[answers].tolist(), strict=True))
            if pairs:
                yield [(*pair, count) for pair, count in sorted(pairs.items())]

    def _teacher(self, federation: Federation, rung: int) -> TeacherFeatures | None:
        spec, read = federation.spec, teacher_reader(self._database, federation)
        if not (node := spec.blueprint_at(spec.ladder[rung]).teacher):
            return None
        run = StagedTeacher(node, spec.blueprint.image, read, stays_open=True)

        def features(batch: Samples) -> Array:
            if len(self._features) > _MOST_REMEMBERED:
                self._features.clear()
            key = (spec.teacher, rung, hashlib.sha256(batch.tobytes()).digest())
            if key not in self._features:
                self._features[key] = run(batch)
            return self._features[key]

        return features

    def _part(self, spec: FederationSpec, part_id: int) -> ValidationSet:
        with self._database.read() as connection:
            if (payload := validation.load_part(connection, part_id)) is None:
                raise _Abandoned
        return _scored_part(spec, payload)


def _accuracy(cells: Cells) -> float:
    return sum(count for true, said, count in cells if true == said) / sum(c[2] for c in cells)


def _by_class(spec: FederationSpec, cells: Cells) -> list[ClassAccuracy]:
    index = spec.class_index
    rows: dict[int, dict[str, int]] = {number: {} for number in index.numbers}
    for true, said, count in cells:
        rows.get(true, {})[index.roster[said].name] = count
    return [
        ClassAccuracy(
            name=name,
            images=(images := sum(row.values())),
            accuracy=row.get(name, 0) / images if images else None,
            taken_for=row,
        )
        for name, row in zip(spec.classes, rows.values(), strict=True)
    ]


def follow_classes(connection: Connection, federation: Federation) -> None:
    """A removed class's images stay, but no longer count. Scores with them would not compare."""
    before = validation.count_images(connection, federation.id)
    for part_id in validation.part_ids(connection, federation.id):
        part = _scored_part(federation.spec, validation.load_part(connection, part_id) or b"")
        validation.set_count(connection, part_id, len(part.labels))
    if validation.count_images(connection, federation.id) != before:
        validation.forget_scores(connection, federation.id)


def follow_input(connection: Connection, old: FederationSpec, federation: Federation) -> None:
    """After an upgrade. The originals are not here, so the stored images are scaled."""
    image, classes = old.blueprint.image, len(old.class_index.roster)
    modality, parts = modality_of(federation.spec.blueprint.image), list[ValidationSet]()
    for part_id in validation.part_ids(connection, federation.id):
        payload = validation.load_part(connection, part_id) or b""
        images, labels = ValidationSet.decode(payload, image.shape, classes, image.dtype)
        scaled = ValidationSet(np.stack(list(map(modality.decode, images))), labels)
        parts += _split(scaled, max(1, _PART_BYTES // math.prod(modality.shape)))
    validation.replace(connection, federation.id, parts)
    follow_classes(connection, federation)


def _identity(federation: Federation) -> tuple[int, str]:
    return federation.id, federation.spec.roster_id


def _scored_part(spec: FederationSpec, data: bytes) -> ValidationSet:
    classes = spec.class_index
    image = spec.blueprint.image
    images, labels = ValidationSet.decode(data, image.shape, len(classes.roster), image.dtype)
    counts = np.isin(labels, classes.numbers)
    return ValidationSet(images[counts], labels[counts])


def _split(whole: ValidationSet, size: int) -> Iterator[ValidationSet]:
    for start in range(0, len(whole.labels), size):
        yield ValidationSet(whole.images[start : start + size], whole.labels[start : start + size])
