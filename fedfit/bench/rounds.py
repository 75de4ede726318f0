"""Time real rounds with a coordinator."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from edge_sdk import Budget, Device, InputError, RoundReport, Status
from edge_sdk.data.examples import Examples

_NOISE_IMAGES = 600


def time_rounds(
    url: str,
    token: str | None,
    data: Path | None,
    rounds: int,
    name: str,
    threads: int,
    on_status: Callable[[Status], None],
) -> list[RoundReport]:
    """Enrols as a new device, so the state of a real one on this machine is left alone."""
    if token is None:
        raise InputError("timing rounds needs the federation's join token: give --token")
    reports: list[RoundReport] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Device(
            url,
            token=token,
            state_dir=Path(folder) / "state",
            name=name,
            budget=Budget(threads=threads),
            on_status=on_status,
            on_round=reports.append,
        ) as device,
    ):
        device.train(data or _write_noise(device, Path(folder) / "noise.npz"), rounds=rounds)
    if not reports:
        raise InputError("the federation has finished, so there are no rounds to time")
    return reports


def _write_noise(device: Device, path: Path) -> Path:
    model = device.train(rounds=0).model
    if "bench" not in model.federation.lower():
        raise InputError(
            f"training on noise would spoil federation {model.federation!r}: give --data, or "
            "make one to spare with `fedfit create bench --classes a,b`"
        )
    noise = Examples.noise(_NOISE_IMAGES, model.modality(), len(model.classes))
    np.savez(path, x=noise.pixels(), y=noise.labels)
    return path
