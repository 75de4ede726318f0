"""Settings of `attending`, which prunes by attention scores."""

from typing import Literal

from pydantic import Field

from fedfit_core.blueprint import Blueprint
from fedfit_core.chains import stages_of
from fedfit_core.methods import Method, TrainingSettings


class AttendingSettings(TrainingSettings):
    scoring_epochs: int = Field(default=5, ge=1, le=1000)
    scoring_width: float = Field(
        default=2, ge=1, le=1000, description="How many times its own width a device scores"
    )
    matching: Literal["rank", "index"] = "rank"

    def check_model(self, blueprint: Blueprint) -> None:
        stages_of(blueprint)


METHOD = Method(AttendingSettings, can_freeze=False)
