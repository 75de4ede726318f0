"""Make a file answer rightly on corrected images, and leave its other answers as they are.

A head cannot bend to one image without moving on many. So the file keeps the features of each
image that it would get wrong, and lifts that image's class for any input that lies close to them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedfit_core.model.tensors import Array
from fedfit_export.endings import Ending
from fedfit_export.metadata import FAMILIARITY, INPUT, OUTPUT
from fedfit_export.pixels import Pixels
from fedfit_export.runtime import open_session

MOST_CHECKED = 256
"""Only so many of the latest corrections are run through a new model."""
MOST_KEPT = 64

_PREFIX = "/corrections/"
# The class's lead over all others together, in logits. Below the first it is raised to the second.
_ENOUGH_LEAD, _GIVEN_LEAD = 1.0, 3.0
# A correction reaches as far as its features move, at the least, when the image shifts this much.
_SHIFT = 1 / 32
# Of the features' length: how close two inputs are if they are the same image, and the most reach.
_SAME, _FURTHEST = 1e-3, 0.2


@dataclass
class Exemplar:
    features: Array
    radius: float
    label: int
    lift: float

    def distance(self, features: Array) -> float:
        return float(np.linalg.norm(self.features - features))

    @property
    def least_radius(self) -> float:
        return _SAME * float(np.linalg.norm(self.features)) + 1e-6


def with_corrections(
    onnx_file: bytes,
    corrections: Iterable[tuple[Pixels, int]],
    *,
    most_bytes: float | None = None,
    threads: int = 1,
) -> bytes:
    """`corrections` are images with their class's index, the latest last.

    Those that the file holds already stay. Past `most_bytes`, the oldest go.
    """
    ending = Ending(onnx_file, _PREFIX)
    exemplars, reader = _exemplars_in(ending.take_out()), _Reader(ending, threads)
    seen = [(one.features, one.label) for one in exemplars]
    for pixels, label in corrections:
        features, logits, is_familiar = reader.read(pixels)
        is_kept = False
        for other in exemplars:
            if (distance := other.distance(features)) <= other.least_radius:
                is_kept |= other.label == label
            if other.label != label:
                other.radius = min(other.radius, distance)
        exemplars = [one for one in exemplars if one.radius >= one.least_radius]
        lead = float(logits[label] - np.logaddexp.reduce(np.delete(logits, label)))
        if not is_kept and (lead < _ENOUGH_LEAD or not is_familiar):
            new = Exemplar(features, 0, label, max(_ENOUGH_LEAD, _GIVEN_LEAD - lead))
            moves = [new.distance(reader.read(moved)[0]) for moved in _shifted(pixels)]
            rivals = (new.distance(other) for other, its_label in seen if its_label != label)
            limits = [distance for distance in rivals if distance > new.least_radius]
            furthest = _FURTHEST * float(np.linalg.norm(features))
            new.radius = max(2 * new.least_radius, min(furthest, *moves, *limits))
            exemplars.append(new)
        seen.append((features, label))
    classes, exemplars = reader.classes, exemplars[-MOST_KEPT:]
    del reader
    while True:
        _add(ending, exemplars, classes)
        if len(content := ending.content()) <= (most_bytes or np.inf) or not exemplars:
            return content
        ending.take_out()
        del exemplars[0]


def without_corrections(onnx_file: bytes) -> bytes:
    (ending := Ending(onnx_file, _PREFIX)).take_out()
    return ending.content()


def with_stand_ins(onnx_file: bytes, count: int, features: int, classes: int) -> bytes:
    """It costs what a file with so many corrections does."""
    ending = Ending(onnx_file, _PREFIX)
    _add(ending, [Exemplar(np.ones(features, np.float32), 1, 0, 1)] * count, classes)
    return ending.content()


class _Reader:
    """Runs the file without its corrections."""

    def __init__(self, ending: Ending, threads: int) -> None:
        outputs, count = ending.graph.output, len(ending.graph.output)
        self.classes: int = outputs[0].type.tensor_type.shape.dim[1].dim_value
        self._outputs = [ending.features, ending.logits, *(one.name for one in outputs[1:])]
        for name in self._outputs[:2]:
            outputs.add(name=name)
        self._session = open_session(ending.content(), threads)
        del outputs[count:]

    def read(self, pixels: Pixels) -> tuple[Array, Array, bool]:
        features, logits, *familiarity = self._session.run(self._outputs, {INPUT: pixels[None]})
        return features[0].copy(), logits[0], all(one.item() >= 1 for one in familiarity)


def _shifted(pixels: Pixels) -> list[Pixels]:
    step = max(1, round(_SHIFT * max(pixels.shape[:2])))
    rows, columns = (np.arange(length) for length in pixels.shape[:2])
    return [
        pixels[(rows + down).clip(0, rows[-1])][:, (columns + across).clip(0, columns[-1])]
        for down, across in ((step, 0), (0, step), (-step, 0), (0, -step))
        if len(rows) > 1 or not down
    ]


def _exemplars_in(constants: dict[str, Array]) -> list[Exemplar]:
    parts = (constants.get(name, ()) for name in ("features", "radii", "lifts"))
    return [
        Exemplar(features, float(radius), int(lifts.argmax()), float(lifts.max()))
        for features, radius, lifts in zip(*parts, strict=True)
    ]


def _add(ending: Ending, exemplars: Sequence[Exemplar], classes: int) -> None:
    """A lift is whole within half of its radius, and fades to nothing at all of it."""
    if not exemplars:
        return
    emit, constant = ending.emit, ending.constant
    lifts = np.zeros((len(exemplars), classes))
    for row, one in zip(lifts, exemplars, strict=True):
        row[one.label] = one.lift
    kept = constant("features", [one.features for one in exemplars])
    own = emit("Unsqueeze", [ending.features, constant("axis", [1], np.int64)], "own")
    gaps = emit("ReduceL2", [emit("Sub", [own, kept], "offsets")], "gaps", axes=[2], keepdims=0)
    shares = emit("Div", [gaps, constant("radii", [one.radius for one in exemplars])], "shares")
    nearness = emit("HardSigmoid", [shares], "nearness", alpha=-2.0, beta=2.0)
    lifted = emit("MatMul", [nearness, constant("lifts", lifts)], "lifted")
    ending.maker_of(OUTPUT).input[0] = emit("Add", [ending.logits, lifted], "logits")
    if last := ending.maker_of(FAMILIARITY):
        nearest = emit("ReduceMax", [nearness], "nearest", axes=[1])
        last.input.append(emit("Add", [nearest, nearest], "familiarity"))
