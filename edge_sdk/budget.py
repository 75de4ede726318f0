"""The limits that an app sets."""

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real

from fedfit_core.support.errors import InputError

MEGABYTE = 2**20


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What the SDK may use. It picks considerate values for memory, threads and round time."""

    memory_mb: float | None = None
    """Resident memory of the SDK in the app and of its worker, together, in MiB."""
    round_seconds: float | None = None
    """Training time in one round."""
    upload_bytes: int | None = None
    """Size of one round's update."""
    latency_ms: float | None = None
    """Median time of one prediction from an array of the model's input size."""
    file_bytes: int | None = None
    """Size of the ONNX file."""
    macs_fraction: float | None = None
    """Share of the full model's multiply-accumulates, for training and for prediction."""
    threads: int | None = None
    """For training and for prediction."""
    int8: bool = True
    """Whether a quantised model may be used where it meets a latency or file limit better."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None or field.name == "int8":
                continue
            kind, noun = (Integral, "whole number") if field.name == "threads" else (Real, "number")
            if not (isinstance(value, kind) and 0 < float(value) < math.inf):
                raise InputError(f"{field.name} must be a {noun} above 0, not {value!r}")
        if self.macs_fraction is not None and self.macs_fraction > 1:
            raise InputError(f"macs_fraction must be at most 1, not {self.macs_fraction!r}")


def serving_limits(budget: Budget) -> dict[str, float]:
    """Those of its limits that apply to a model file."""
    limits = {name: getattr(budget, name) for name in ("latency_ms", "file_bytes", "macs_fraction")}
    return {name: float(limit) for name, limit in limits.items() if limit is not None}
