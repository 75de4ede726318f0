"""The demo on real photos: the teacher beside two pruned sizes, and beside training alone."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import as_file, files
from pathlib import Path

import numpy as np

from fedfit.demo.processes import Children, LocalCoordinator
from fedfit.evaluation import evaluate
from fedfit.terminal import format_size, note
from fedfit_core.support.errors import InputError, MissingExtraError, UnreachableError
from fedfit_export.predictor import Predictor, time_predictions

# Each has three of the five kinds.
FLEET = {"laptop": (), "box": ("--max-macs-fraction", 1), "pi": ("--max-macs-fraction", 1 / 4)}
_PHOTOS_A_CLASS, _TEST_PHOTOS_A_CLASS = 8, 20


@dataclass(frozen=True)
class PhotoRow:
    device: str
    model: str
    parameters: int
    file: str
    latency_ms: float
    accuracy: float
    alone: float
    """Both on all five kinds."""


def run_on_photos(
    children: Children,
    coordinator: LocalCoordinator,
    scratch: Path,
    out: Path,
    show: Callable[[str], None],
) -> list[PhotoRow] | None:
    """None if the pre-trained networks cannot be had."""
    classes = _deal(scratch := scratch / "flowers")
    note("Three devices with 24 photos of flowers each start from pre-trained networks.")
    try:
        created = coordinator.admin.create(
            "flowers", classes=classes, quorum=len(FLEET), on_progress=show
        )
    except (UnreachableError, MissingExtraError, InputError) as error:
        note(f"That part is left out: {error}")
        return None
    # Before any round, a device's model is from its own photos alone.
    for rounds, folder, detail in ((0, scratch, "alone"), (1, out, "together")):
        show(f"they learn {detail}")
        for name, flags in FLEET.items():
            arguments: list[object] = [
                "join",
                created.url,
                "--name",
                name,
                "--rounds",
                rounds,
                *flags,
            ]
            arguments += ["--state", scratch / f"{name}.state", "--data", scratch / name]
            arguments += ["--out", folder / f"flowers-{name}.onnx"]
            children.start(f"flowers-{name}", arguments, {"FEDFIT_JOIN_TOKEN": created.join_token})
            # One by one, so that each times the teacher on a quiet machine.
            while not rounds and children.running() - {"coordinator"}:
                time.sleep(0.1)
        while children.running() - {"coordinator"}:
            time.sleep(0.1)
    show("testing their models")
    full = next(rung.macs for rung in created.ladder if not rung.is_teacher)
    return [_measure(name, full, scratch, out) for name in FLEET]


def _deal(folder: Path) -> list[str]:
    """Returns the classes. No photo is dealt twice."""
    with as_file(files(__package__) / "data/flowers.zip") as archive:
        shutil.unpack_archive(archive, folder / "all")
    piles = {kind.name: sorted(kind.iterdir()) for kind in sorted((folder / "all").iterdir())}
    classes = list(piles)
    hands = [("test", kind, _TEST_PHOTOS_A_CLASS) for kind in classes]
    for number, name in enumerate(FLEET):
        hands += [(name, classes[(2 * number + one) % 5], _PHOTOS_A_CLASS) for one in range(3)]
    for name, kind, count in hands:
        (place := folder / name / kind).mkdir(parents=True)
        for _ in range(count):
            shutil.move(piles[kind].pop(), place)
    return classes


def _measure(name: str, full_macs: int, scratch: Path, out: Path) -> PhotoRow:
    def accuracy(model: Predictor) -> float:
        result = evaluate(model, scratch / "test")
        return float(np.sum(result.correct) / np.sum(result.images))

    alone = accuracy(Predictor(scratch / f"flowers-{name}.onnx"))
    model = Predictor(file := out / f"flowers-{name}.onnx")
    return PhotoRow(
        device=name,
        model=format_size(model.info.macs / full_macs),
        parameters=model.info.parameters,
        file=str(file),
        latency_ms=float(np.median(time_predictions(model, seconds=0.1))),
        accuracy=accuracy(model),
        alone=alone,
    )
