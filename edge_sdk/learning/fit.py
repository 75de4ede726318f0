"""What a method is given to train on in a round, and what it gives back."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum

from edge_sdk.data.examples import Examples
from edge_sdk.worker.link import Link
from fedfit_core.formats.wire import Payload
from fedfit_core.messages.batches import Members
from fedfit_core.messages.protocol import Task


class Engine(StrEnum):
    ONNX = "onnx"
    TORCH = "torch"
    TORCH_GPU = "torch-gpu"


@dataclass(frozen=True)
class FitConfig:
    task: Task
    global_model: Payload
    memory: Payload | None
    """What this method's last accepted round kept on the device."""
    examples: Examples
    steps: int
    link: Link
    finish_by: float = math.inf
    """On the link's clock."""
    hold_out: Examples | None = None
    """For a method's own gates. It may be empty."""
    threads: int = 1
    engine: Engine = Engine.ONNX

    def opening(self, steps: int) -> "FitConfig":
        """A stage before the main training, which may take up to half of the time."""
        now = self.link.now()
        return replace(self, steps=steps, finish_by=now + (self.finish_by - now) / 2)


@dataclass(frozen=True)
class Metrics:
    steps: int
    loss: float
    seconds: float

    def after(self, opening: "Metrics") -> "Metrics":
        return replace(self, seconds=opening.seconds + self.seconds)


@dataclass(frozen=True)
class FitResult:
    update: Payload
    metrics: Metrics
    memory: Payload | None = None
    images: int | None = None
    """How many it learnt from, if its steps do not say."""
    batches: tuple[Members, ...] = ()
