"""Settings of the baselines and published methods that `fedfit` and `head` are compared with."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from fedfit_core.formats.wire import TensorForm
from fedfit_core.methods import Method, TrainingSettings
from fedfit_core.model.blueprint import Blueprint, Layout, layout_of
from fedfit_core.model.slicing import is_inside
from fedfit_core.model.tensors import STATISTIC, TensorSpec, Widths, rung_tensor
from fedfit_core.model.topology import blocks_of
from fedfit_core.support.errors import InputError

LOCAL = Method(TrainingSettings, shares_model=False, needs_torch=False)
"""The baseline in which every device trains alone."""


FEDAVG = Method(TrainingSettings, allows_stale_updates=True, needs_torch=False)
"""The baseline with one size for all."""


FEDDROP = Method(TrainingSettings, allows_stale_updates=True, keeps_rungs=False, needs_torch=False)
"""The baseline that gives each device random channels each round."""


SIZE_STATISTICS = "size_statistics"
"""The kind of tensor that holds all the batch-norm statistics of one size, end to end."""


def statistics_of(layout: Layout) -> list[TensorSpec]:
    return [spec for spec in layout.tensors.values() if spec.kind == STATISTIC and not spec.frozen]


def sizes_to_collect(layout: Layout, ladder: Sequence[Widths], own: Widths) -> dict[str, Widths]:
    """By tensor name. Smaller sizes count too, so that one which no device has gets statistics."""
    inside = {rung_tensor(rung): size for rung, size in enumerate(ladder) if is_inside(size, own)}
    return inside if statistics_of(layout) else {}


class HeteroFlSettings(TrainingSettings):
    mask_absent_classes: bool = Field(
        default=True, description="Shows the coordinator which classes each device has"
    )


HETEROFL = Method(
    HeteroFlSettings, default_model="cnn-bn", allows_stale_updates=True, needs_torch=False
)
"""The baseline of nested slices with statistics for each size."""


class AttendingSettings(TrainingSettings):
    scoring_epochs: int = Field(default=5, ge=1, le=1000)
    scoring_width: float = Field(
        default=2, ge=1, le=1000, description="How many times its own width a device scores"
    )
    matching: Literal["rank", "index"] = "rank"

    def check_model(self, blueprint: Blueprint) -> None:
        blocks_of(blueprint)


ATTENDING = Method(AttendingSettings, can_freeze=False, keeps_rungs=False)
"""It prunes by attention scores."""


LOGIT = "logit"
"""The kind of tensor that ranks a group's channels."""


def logits_name(group: str) -> str:
    return f"{group}.logits"


class FedMapSettings(TrainingSettings):
    candidate_width: float = Field(
        default=1.25, ge=1, le=1000, description="How many times its own width a device probes"
    )
    probe_steps: int = Field(default=8, ge=1, le=10_000)
    probe_rate: float = Field(default=5.0, gt=0, le=1000)
    width_penalty: float = Field(default=1.0, ge=0, le=1000)
    noise: float = Field(default=0.3, ge=0, le=100, description="Gumbel scale in the first round")
    noise_fading: float = Field(default=0.9, ge=0, le=1, description="Its factor for each round")


FEDMAP = Method(FedMapSettings, keeps_rungs=False)
"""It learns which channels suit each size by probing."""


class LgMixSettings(TrainingSettings):
    fixed_lambda: float | None = Field(
        default=None, ge=0, le=1, description="0 is FedAvg and 1 is local; by default, measured"
    )


LGMIX = Method(LgMixSettings, needs_torch=False)
"""It mixes each device's own update with the global one."""


THRESHOLD = "threshold"
"""The kind of tensor that holds a threshold for each unit of a layer."""


def thresholds_name(group: str) -> str:
    return f"{group}.thresholds"


def threshold_forms(layout: Layout) -> dict[str, TensorForm]:
    return {thresholds_name(g): TensorForm(THRESHOLD, (full,)) for g, full in layout.widths.items()}


class SpaFlSettings(TrainingSettings):
    learning_rate: float = Field(default=0.01, gt=0, le=100)
    weight_decay: float = Field(default=0, ge=0, le=1)
    alpha: float = Field(default=2e-3, ge=0, le=100, description="The push towards sparsity")

    def check_model(self, blueprint: Blueprint) -> None:
        blocks_of(blueprint)
        if layout_of(blueprint).standardised_layers:
            raise InputError("it prunes by weight size, which standardised filters ignore")


SPAFL = Method(
    SpaFlSettings, default_model="cnn-bn", shares_model=False, takes_weights=False, can_freeze=False
)
"""Only pruning thresholds travel."""


class SubFedAvgSettings(TrainingSettings):
    epochs: int = Field(default=2, ge=1, le=10_000)
    pruning: Literal["structured", "unstructured", "hybrid"] = "structured"
    channel_step: float = Field(
        default=0.2, gt=0, lt=1, description="Share of channels a cut takes"
    )
    channel_target: float = Field(default=0.5, ge=0, lt=1, description="Share of the full width")
    weight_step: float = Field(default=0.1, gt=0, lt=1, description="Share of weights a cut takes")
    weight_target: float = Field(default=0.5, ge=0, lt=1)
    min_accuracy: float = Field(default=0.5, ge=0, le=1, description="On the hold-out, after a cut")

    def check_model(self, blueprint: Blueprint) -> None:
        shapes = layout_of(blueprint).shapes
        for layer, block in blocks_of(blueprint).items():
            if self.pruning != "unstructured" and len(shapes[layer]) == 3 and not block.norm:
                raise InputError(f"it ranks channels by batch norm, and {layer!r} has none")


SUBFEDAVG = Method(
    SubFedAvgSettings,
    default_model="cnn-bn",
    shares_statistics=False,
    can_freeze=False,
    keeps_rungs=False,
)
"""Each device's sub-network only shrinks."""
