"""Settings of `subfedavg`, in which each device's sub-network only shrinks."""

from typing import Literal

from pydantic import Field

from fedfit_core.methods import Method, TrainingSettings
from fedfit_core.model.blueprint import Blueprint
from fedfit_core.model.layout import layout_of
from fedfit_core.model.topology import blocks_of
from fedfit_core.support.errors import InputError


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


METHOD = Method(
    SubFedAvgSettings,
    default_model="cnn-bn",
    shares_statistics=False,
    can_freeze=False,
    keeps_rungs=False,
)
