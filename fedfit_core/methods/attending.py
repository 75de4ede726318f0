"""Settings of `attending`, which prunes by attention scores."""

from typing import Literal

from pydantic import Field

from fedfit_core.methods import Method, TrainingSettings
from fedfit_core.model.blueprint import Blueprint
from fedfit_core.model.topology import blocks_of


class AttendingSettings(TrainingSettings):
    scoring_epochs: int = Field(default=5, ge=1, le=1000)
    scoring_width: float = Field(
        default=2, ge=1, le=1000, description="How many times its own width a device scores"
    )
    matching: Literal["rank", "index"] = "rank"

    def check_model(self, blueprint: Blueprint) -> None:
        blocks_of(blueprint)


METHOD = Method(AttendingSettings, can_freeze=False, keeps_rungs=False)
