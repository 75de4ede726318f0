"""Settings of `spafl`, in which only pruning thresholds travel."""

from pydantic import Field

from fedfit_core.formats.wire import TensorForm
from fedfit_core.methods import Method, TrainingSettings
from fedfit_core.model.blueprint import Blueprint
from fedfit_core.model.layout import Layout, layout_of
from fedfit_core.model.topology import blocks_of
from fedfit_core.support.errors import InputError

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


METHOD = Method(
    SpaFlSettings, default_model="cnn-bn", shares_model=False, takes_weights=False, can_freeze=False
)
