"""Settings of `lgmix`, which mixes each device's own update with the global one."""

from pydantic import Field

from fedfit_core.methods import Method, TrainingSettings


class LgMixSettings(TrainingSettings):
    fixed_lambda: float | None = Field(
        default=None, ge=0, le=1, description="0 is FedAvg and 1 is local; by default, measured"
    )


METHOD = Method(LgMixSettings, needs_torch=False)
