"""Settings of `fedfit`, the default method."""

from pydantic import Field

from fedfit_core.methods import Method, TrainingSettings


class FedfitSettings(TrainingSettings):
    server_momentum: float = Field(default=0.7, ge=0, lt=1)
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)


METHOD = Method(FedfitSettings, allows_stale_updates=True)
