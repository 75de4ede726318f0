"""The demo's script: a federation, a latecomer, and the same devices training alone."""

import io
import re
import secrets
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from edge_sdk.data.examples import Examples
from edge_sdk.files import write_atomically
from edge_sdk.network.http import HttpClient
from fedfit.demo.dataset import CLASSES, IMAGE_SIZE, share_out
from fedfit.demo.processes import Children
from fedfit.evaluation import evaluate
from fedfit.terminal import live_line, note
from fedfit_core.admin import CreatedFederation, FederationStatus
from fedfit_core.federation import NewFederation
from fedfit_export.predictor import Predictor, time_predictions


class DemoDevice(NamedTuple):
    name: str
    budget: str
    flags: tuple[object, ...]


FLEET = (
    DemoDevice("large", "none", ()),
    DemoDevice("medium", "1/2 MACs", ("--max-macs-fraction", 1 / 2)),
    DemoDevice("small", "1/4 MACs", ("--max-macs-fraction", 1 / 4)),
    DemoDevice("tiny", "1/16 MACs", ("--max-macs-fraction", 1 / 16)),
)
LATECOMER = DemoDevice("latecomer", "1/8 MACs", ("--max-macs-fraction", 1 / 8))
EVERYONE = (*FLEET, LATECOMER)

_STEPS_A_ROUND = 24


@dataclass(frozen=True)
class Row:
    device: str
    budget: str
    widths: dict[str, int]
    parameters: int
    file: str
    file_bytes: int
    latency_ms: float
    accuracy: float
    alone: float


def run_demo(out: Path, rounds: int, seed: int) -> list[Row]:
    shares = share_out(len(EVERYONE), seed)
    _write_samples(out / "samples", shares[-1].test)
    with tempfile.TemporaryDirectory(prefix="fedfit-demo-") as temporary:
        scratch = Path(temporary)
        for device, share in zip(EVERYONE, shares, strict=True):
            for part, examples in share._asdict().items():
                np.savez(scratch / f"{device.name}-{part}", x=examples.pixels(), y=examples.labels)
        with live_line() as show, Children(scratch) as children:
            stage = _Stage(children, scratch, show, seed)
            with stage.start_coordinator() as client:
                stage.federate(client, rounds, out)
                stage.train_alone(client, rounds)
        # Timed last, when nothing else is running.
        return [_measure(device, out, scratch) for device in EVERYONE]


class _Stage:
    def __init__(
        self, children: Children, scratch: Path, show: Callable[[str], None], seed: int
    ) -> None:
        self._children, self._scratch, self._show, self._seed = children, scratch, show, seed
        self._admin_token = secrets.token_hex(32)

    def start_coordinator(self) -> HttpClient:
        self._show("starting the coordinator")
        arguments: list[object] = ["serve", "--port", 0, "--db", self._scratch / "demo.db"]
        self._children.start("coordinator", arguments, {"FEDFIT_ADMIN_TOKEN": self._admin_token})
        while not (
            url := re.search(r"http://127\.0\.0\.1:\d+(?=\s)", self._children.log("coordinator"))
        ):
            self._children.running()
            time.sleep(0.05)
        note(f"A coordinator is running at {url[0]}, on SQLite.")
        return HttpClient(url[0])

    def federate(self, client: HttpClient, rounds: int, out: Path) -> None:
        created = self._create(client, "fashion", "fedfit", rounds, len(FLEET), _STEPS_A_ROUND)
        note(f"{len(FLEET)} devices measure themselves, pick a size and train together.")
        for device in FLEET:
            self._join(created, device, "--out", out / f"{device.name}.onnx")
        reported = 0
        while self._devices_running():
            path = f"v1/federations/{created.name}"
            status = client.fetch(FederationStatus, "GET", path, self._admin_token)
            self._show(status.waiting_for)
            if status.rounds_completed > reported:
                reported = status.rounds_completed
                note(f"  round {reported:2} of {rounds}: training loss {status.loss:.3f}")
        note("A fifth device joins after the last round, and gets a model of its size.")
        self._join(created, LATECOMER, "--rounds", 0, "--out", out / f"{LATECOMER.name}.onnx")

    def train_alone(self, client: HttpClient, rounds: int) -> None:
        """As many steps on the same schedule, in one long round of the `local` method."""
        note("For comparison, each device now trains alone.")
        created = self._create(client, "alone", "local", 1, len(EVERYONE), rounds * _STEPS_A_ROUND)
        for device in EVERYONE:
            self._join(created, device, "--out", self._scratch / f"{device.name}-alone.onnx")
        while running := self._devices_running():
            self._show(f"{running} devices are at work")

    def _create(
        self, client: HttpClient, name: str, method: str, rounds: int, devices: int, steps: int
    ) -> CreatedFederation:
        request = NewFederation(
            name=name,
            classes=CLASSES,
            image_size=IMAGE_SIZE,
            channels=1,
            method=method,
            settings={"min_steps": steps},
            rounds=rounds,
            updates_per_round=devices,
            quorum=devices,
            deadline_seconds=3600,
            seed=self._seed,
        )
        return client.fetch(CreatedFederation, "POST", "v1/federations", self._admin_token, request)

    def _join(self, federation: CreatedFederation, device: DemoDevice, *flags: object) -> None:
        name = f"{device.name}-{federation.name}"
        arguments: list[object] = ["join", federation.url, "--name", device.name, "--threads", 1]
        arguments += ["--state", self._scratch / name, *device.flags, *flags]
        arguments += ["--data", self._scratch / f"{device.name}-training.npz"]
        self._children.start(name, arguments, {"FEDFIT_JOIN_TOKEN": federation.join_token})

    def _devices_running(self) -> int:
        time.sleep(0.25)
        return len(self._children.running() - {"coordinator"})


def _measure(device: DemoDevice, out: Path, scratch: Path) -> Row:
    file, test = out / f"{device.name}.onnx", scratch / f"{device.name}-test.npz"
    predictor = Predictor(file)
    return Row(
        device=device.name,
        budget=device.budget,
        widths=predictor.info.widths,
        parameters=predictor.info.parameters,
        file=str(file),
        file_bytes=file.stat().st_size,
        latency_ms=float(np.median(time_predictions(predictor, seconds=0.1))),
        accuracy=evaluate(predictor, test).accuracy,
        alone=evaluate(Predictor(scratch / f"{device.name}-alone.onnx"), test).accuracy,
    )


def _write_samples(folder: Path, examples: Examples) -> None:
    """An image of each of the device's commonest classes, to try `fedfit predict` on."""
    labels, first, counts = np.unique(examples.labels, return_index=True, return_counts=True)
    for position in np.argsort(-counts)[:3]:
        encoded = io.BytesIO()
        Image.fromarray(examples[first[[position]]].pixels()[0, :, :, 0]).save(encoded, "PNG")
        write_atomically(folder / f"{CLASSES[labels[position]]}.png", encoded.getvalue())
